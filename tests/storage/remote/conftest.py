from tests.remote_fixtures import _as_a_new_process, certificate, kind, node, on_node, running, uploaded, url  # noqa: F401
