from tests.remote_fixtures import _as_a_new_process, certificate, kind, node, running, uploaded, url  # noqa: F401
from tests.server.pages import browser, page, service  # noqa: F401
