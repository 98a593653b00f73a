import base64
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kernelcache as kc
from kernelcache.storage.remote.backend import RemoteFault
from tests.artifacts import entry, key, noise, packed, store_of
from tests.servers import SECRET, Service, connect

READER = "read only tökén"
NASTY = "<script>document.title='owned'</script>\"'\\\n\x1b[31m{{ 7*7 }}"
ESCAPED = "<script>document.title='owned'</script>\"'\\\\n\\x1b[31m{{ 7*7 }}"
PATH = f"/v2/entries/{key('a').id}"


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path / "server", "--max-upload", "100kB", "--read-token", READER) as started:
        yield started
        assert "Traceback" not in started.log()
        assert SECRET not in started.log()


def basic(text):
    return {"Authorization": "Basic " + base64.b64encode(text.encode()).decode()}


def samples(service):
    families = text_string_to_metric_families(service.request("GET", "/metrics")[1].decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_all_but_the_health_check_is_behind_a_token(service):
    data = packed(entry("a"))
    for method, path in (
        ("PUT", PATH),
        ("GET", PATH),
        ("HEAD", PATH),
        ("GET", "/"),
        ("GET", "/metrics"),
        ("GET", "/v2/entries"),
        ("DELETE", PATH),
    ):
        body = data if method == "PUT" else None
        for wrong in ({}, basic("me:wrong"), basic(":"), {"Authorization": "Bearer"}, {"Authorization": "Basic é!"}):
            assert service.request(method, path, body, None, wrong)[0] == 401
        status = service.request(method, path, body, None, basic(f"me:{READER}"))[0]
        assert status == (200 if method in ("GET", "HEAD") else 403)
        assert service.request(method, path, body)[0] in (200, 201, 204)
    assert service.request("GET", "/healthz", token=None)[:2] == (200, b"ok\n")


def test_a_job_with_the_read_only_token_hits_and_warns_once(service, node, uploaded, caplog):
    connect(service.url).put(key("a").id, packed(entry("a")))
    cache = node(service.base, remote_token=READER)
    for name in "bc":
        cache.insert(entry(name))
    uploaded()
    assert cache.get(key("a"))
    assert len(caplog.records) == 1
    assert "REMOTE_READ_ONLY" in caplog.text


def test_uploads_are_limited_verified_and_never_replace_a_sound_entry(service):
    first, large = packed(entry("a")), packed(kc.Entry(key("a"), noise(20_000_000)))
    for body, status in (
        (b"", 400),
        (first[:-1], 400),
        (packed(entry("b")), 400),
        (large, 413),
        (iter([large]), 413),
    ):
        assert service.request("PUT", PATH, body)[0] == status
    assert service.request("PUT", PATH, headers={"Content-Length": str(10**12)})[0] == 413
    with socket.create_connection(("127.0.0.1", service.port)) as cut:
        cut.sendall(f"PUT {PATH} HTTP/1.1\r\nAuthorization: Bearer {SECRET}\r\nContent-Length: 99\r\n\r\nab".encode())
    assert (
        service.request("PUT", "/v2/entries/" + "A" * 64, first)[0]
        == service.request("GET", "/v2/entries?prefix=%25")[0]
        == 400
    )
    assert service.request("HEAD", PATH)[0] == 404
    assert service.request("PUT", PATH, first)[0] == 201
    assert not connect(service.url).put(key("a").id, packed(kc.Entry(key("a"), b"other")), replace=True)
    assert service.request("GET", PATH)[1] == first
    assert service.request("HEAD", PATH)[2]["content-length"] == str(len(first))


def test_a_ruined_database_is_replaced(tmp_path):
    kc.Cache(tmp_path / "made").insert(entry("old"))
    shutil.copytree(tmp_path / "made", tmp_path / "server/store", ignore=shutil.ignore_patterns("cache.db*"))
    (store_of(tmp_path / "server/store") / "cache.db").write_bytes(b"ruined" * 999)
    with Service(tmp_path / "server") as service:
        assert service.request("GET", "/")[0] == 200
        assert service.request("PUT", PATH, packed(entry("a")))[0] == 201


def test_bad_options_are_refused(tmp_path, folder, cli):
    assert "is empty" in cli("serve", "--token", " ", status=2)
    assert "must differ" in cli("serve", "--token", "a", "--read-token", "a", status=2)
    assert "No such file" in cli("serve", "--tls-cert", tmp_path / "none.pem", status=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in cli("serve", "--port", taken.getsockname()[1], status=1)


def test_with_no_token_set_it_makes_one_keeps_it_and_says_how_to_use_it(tmp_path, node):
    (store := tmp_path / "a team's server/store").mkdir(parents=True)
    store.chmod(0o2775)
    with Service(store.parent, token="") as service:
        assert service.request("GET", "/healthz", token=None)[0] == 200
        (path,) = store.glob("*/service-*/token")
        token = path.read_text().strip()
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        assert len(token) >= 32
        assert token not in service.log()
        assert "password" in service.log()
        script = re.search("export .*", service.log())[0] + '; echo "$KERNELCACHE_REMOTE $KERNELCACHE_REMOTE_TOKEN"'
        assert subprocess.check_output(["sh", "-c", script], text=True).split() == [service.base, token]

        assert service.request("PUT", PATH, packed(entry("a")), token)[0] == 201
        for method, route in (("DELETE", PATH), ("PUT", PATH), ("GET", PATH), ("GET", "/"), ("GET", "/metrics")):
            assert service.request(method, route, token=None)[0] == 401
            assert service.request(method, route, None, None, basic(":"))[0] == 401
        assert service.request("GET", "/", None, None, basic(f"anyone:{token}"))[0] == 200
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait() == 0
        service.recover()
        assert node(service.base, remote_token=token).get(key("a"))


def test_a_terminal_is_shown_the_token_itself(folder):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "kernelcache", "serve", "--port", "0"]
    with open(ours) as terminal, subprocess.Popen(command, stdout=theirs) as process:
        os.close(theirs)
        try:
            printed = next(line for line in terminal if "KERNELCACHE_REMOTE_TOKEN" in line)
        finally:
            process.kill()
    assert "=" + next(folder.glob("*/service-*/token")).read_text().strip() in printed


@pytest.mark.parametrize("cause", ["open to other users", "another user", "link", "empty"])
def test_a_kept_token_that_others_could_know_is_refused(folder, cli, tmp_path, monkeypatch, cause):
    if cause == "another user" and os.geteuid() != 0:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    (private := folder / f"kc-v2/service-{os.geteuid()}").mkdir(0o700, parents=True)
    (private / "token").write_text("\n" if cause == "empty" else "known")
    if cause == "open to other users":
        private.chmod(0o755)
    elif cause == "link":
        private.symlink_to(private.rename(tmp_path / "elsewhere"))
    elif cause == "another user" and os.geteuid() == 0:
        os.chown(private, 12345, -1)
    assert cause in cli("serve", "--port", 0, status=1)


def test_https_checks_the_certificate(tmp_path, certificate, monkeypatch):
    with Service(tmp_path / "server", "--tls-cert", certificate[0], "--tls-key", certificate[1]) as service:
        with pytest.raises(RemoteFault, match="CERTIFICATE_VERIFY_FAILED"):
            connect(service.url).list()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
        assert connect(service.url).put(key("a").id, packed(entry("a")))


def test_metrics_count_jobs_lookups_and_keep_text_as_text(service, node, uploaded, cli, folder):
    node(service.url).get_or_compile(
        key("a", target=NASTY), lambda: kc.Entry(key("a", target=NASTY), b"", name=NASTY, compile_seconds=2)
    )
    uploaded()
    assert node(service.url).get(key("a", target=NASTY))
    cli("pull", service.url)
    found = samples(service)
    assert [found[f"kernelcache_{name}_total",] for name in ("disk_hits", "misses", "uploads", "saved_seconds")] == [
        1,
        1,
        1,
        2,
    ]
    assert found["kernelcache_target_entries", ESCAPED] == found["kernelcache_http_requests_total", "PUT", "201"] == 1
    assert json.loads(service.request("GET", "/v2/entries")[1])[0]["name"] == NASTY
    for number in range(70):
        kc.Cache(service.store).insert(entry("a", target=f"target {number}"))
    counts = [value for name, value in samples(service).items() if name[0] == "kernelcache_target_entries"]
    assert (len(counts), sum(counts)) == (51, 71)
