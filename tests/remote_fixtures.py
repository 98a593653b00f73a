"""Fixtures for the tests of remotes and of the service."""

import os
import shutil
import subprocess

import pytest

import kernelcache as kc
from kernelcache.settings import mounts
from kernelcache.storage.remote import tier
from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.support import log
from tests import servers
from tests.processes import require, wait_until


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch, tmp_path):
    """No test sees the user's cloud settings, or an earlier test's resting remotes and warnings."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in [name for name in os.environ if name.lower() in ("http_proxy", "https_proxy", "all_proxy")]:
        monkeypatch.delenv(name)
    # A closed port, in case a client looks for Google's metadata server.
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, "127.0.0.1:1")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "gcloud"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    # A busy test machine must not pass for a slow remote. Tests of the timeout set their own.
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")
    monkeypatch.setattr(tier, "_connections", {})
    monkeypatch.setattr(log, "_warned", {})
    yield
    # Tests share servers, so an upload that went on would land among the next test's entries.
    stop_uploads()


def tier_of(kind):
    """Returns the marks of a kind of remote. Some servers take long to start, so their tests are slow."""
    return [pytest.mark.slow] if kind in ("s3", "azure") else []


def with_tiers(kinds):
    """Makes parameters of kinds of remote."""
    return [pytest.param(kind, marks=tier_of(kind)) for kind in kinds]


def stop_uploads():
    """Has this process's caches send nothing more, as if it had ended."""
    for breaker, uploads, hits in list(tier._connections.values()):
        breaker.is_down = lambda: True
        with uploads._changed:
            uploads._waiting.clear()
        wait_until(lambda uploads=uploads: not uploads._sending)
        uploads._waiting.clear()
        # Its hits would be listed on the remote half a minute from now.
        breaker.in_time = _refuse
        hits.hurry()
        wait_until(hits._told.is_set)


def _refuse(*_, **__):
    raise RemoteFault("its test has ended")


# Each conftest that imports a fixture gets one of its own, and some servers take long to start.
_servers = {}


@pytest.fixture(scope="session")
def running(pytestconfig, tmp_path_factory):
    """Gives the server of a kind, which tests share."""

    def get(kind):
        require(not servers.missing(kind), servers.missing(kind))
        if kind not in _servers:
            _servers[kind] = servers.start_server(kind, tmp_path_factory.mktemp(kind))
            pytestconfig.add_cleanup(_servers[kind].__exit__)
        return _servers[kind]

    return get


@pytest.fixture(params=with_tiers(servers.KINDS))
def kind(request):
    return request.param


@pytest.fixture
def url(running, kind):
    return running(kind).fresh_url()


@pytest.fixture
def node(tmp_path):
    """Makes a cache with an empty store of its own."""
    return lambda remote, **options: kc.Cache(tmp_path / f"node-{os.urandom(4).hex()}", remote=remote, **options)


@pytest.fixture
def on_node(tmp_path, monkeypatch):
    """Moves to a machine whose cache folder is on NFS."""
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / / rw - ext4 x rw\n2 1 0:2 / {tmp_path}/home rw - nfs4 x rw\n")
    monkeypatch.setattr(mounts, "MOUNT_TABLE", str(tmp_path / "mountinfo"))
    monkeypatch.delenv("KERNELCACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def move(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setenv("TMPDIR", str(tmp_path / name))

    return move


@pytest.fixture
def uploaded():
    """Waits as the end of a process does."""
    return tier._finish


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    require(shutil.which("openssl"), "openssl is not installed")
    files = [tmp_path_factory.mktemp("tls") / name for name in ("cert.pem", "key.pem")]
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files
