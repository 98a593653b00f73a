"""A remote that is dead, hung, slow or closed to us. What each costs in seconds is in `tools/bench remote`."""

import json
import threading
from contextlib import ExitStack

import pytest

import kernelcache as kc
from kernelcache.entries import record
from kernelcache.events.counters import RUN_VARIABLE
from kernelcache.storage.remote import circuit_breaker, sender, uploads
from kernelcache.storage.remote.backends.folder import FolderRemote
from kernelcache.storage.remote.outages import Outage, OutageNote
from tests import servers
from tests.artifacts import entry, key, packed
from tests.processes import finish, require, run, start, wait_until
from tests.proxy import Proxy
from tests.remote_fixtures import with_tiers
from tests.servers import SECRET, connect

JOB = """
import atexit
atexit.register(lambda: print(json.dumps([right, kc.stats().remote_hits, kc.stats().compiles])))
cache = kc.Cache()
right = cache.get(key(0)).binary == binary(0)
def build(number):
    if number == int(sys.argv[1]):
        print(flush=True); sys.stdin.readline()
    return binary(number)
for number in range(1, 6):
    right &= cache.get_or_compile(key([os.getpid(), number]), lambda: build(number)).binary == binary(number)
"""


@pytest.mark.parametrize("kind", with_tiers(servers.KINDS[1:]))
@pytest.mark.slow
def test_a_server_that_hangs_or_dies_in_mid_run_costs_one_warning(running, kind, url, tmp_path):
    connect(url).put(key(0).id, packed(entry(0)))
    with ExitStack() as proxies:
        jobs = []
        # Before the second lookup, and after the last, when only an upload is left.
        for outage, moment in ((Proxy.hang, 1), (Proxy.hang, 5), (Proxy.kill, 1)):
            proxy = proxies.enter_context(Proxy(running(kind).port))
            env = {"KERNELCACHE_REMOTE": proxy.url(url), "KERNELCACHE_DIR": tmp_path / str(proxy.port)}
            jobs.append(job := start(JOB, moment, env=env | {"KERNELCACHE_REMOTE_TIMEOUT": "3"}))
            job.stdout.readline()
            outage(proxy)
            job.stdin.write("\n"), job.stdin.flush()
        for counts, warnings in map(finish, jobs):
            assert counts == [True, 1, 5]
            assert warnings.count("\n") == 1
            assert "KERNELCACHE_REMOTE" in warnings
            assert SECRET not in warnings


def test_a_hung_mount_costs_one_timeout_and_does_not_keep_the_process(folder, tmp_path):
    code = """
    from kernelcache.storage.remote.backends import folder
    calls = []
    folder.open_plain_file = lambda *_: (calls.append(1), time.sleep(9999))
    for name in "abc":
        kc.Cache().get_or_compile(key(name), bytes)
    print(json.dumps([len(calls), kc.stats().compiles, kc.stats().errors]))
    """
    result, warnings = run(code, env={"KERNELCACHE_REMOTE": tmp_path / "nfs", "KERNELCACHE_REMOTE_TIMEOUT": "500ms"})
    assert result == [1, 3, 1]
    assert warnings.count("\n") == 1
    assert "did not answer in 0.5 s" in warnings


def test_a_remote_that_comes_back_is_used_again_and_gets_what_it_missed(tmp_path, node, monkeypatch, caplog):
    monkeypatch.setattr(circuit_breaker, "BACK_OFF_SECONDS", 0.05)
    with servers.Service(tmp_path / "server") as server:
        cache = node(server.url)
        connect(server.url).put(key("there").id, packed(entry("there")))
        server.kill()
        cache.get_or_compile(key("meanwhile"), bytes)
        server.recover()
        wait_until(lambda: not cache._tiers.remotes[0].trouble)
        assert cache.get(key("there"))
        wait_until(lambda: connect(server.url).get(key("meanwhile").id))
    assert len(caplog.records) == 1


@pytest.mark.parametrize("kind", ["redis", "service"])
def test_a_restart_between_two_lookups_is_no_fault(kind, tmp_path, node, counted):
    require(not servers.missing(kind), servers.missing(kind))
    with servers.start_server(kind, tmp_path / "server") as server:
        cache = node(server.url)
        assert cache.get(key("a")) is None
        server.kill()
        server.recover()
        connect(server.url).put(key("a").id, packed(entry("a")))
        assert cache.get(key("a"))
        assert counted("errors") == 0


def test_uploads_do_not_hold_the_job_up_or_fill_its_memory(tmp_path, node, monkeypatch, uploaded, caplog):
    monkeypatch.setattr(sender, "MAX_WAITING_BYTES", 100_000)
    go, put = threading.Event(), FolderRemote.put
    monkeypatch.setattr(FolderRemote, "put", lambda *args, **kwargs: go.wait() and put(*args, **kwargs))
    cache = node(tmp_path / "nfs")
    for name in range(20):
        cache.insert(entry(name, 10_000))
    assert connect(tmp_path / "nfs").list() == []
    assert 0 < cache._tiers.remotes[0]._uploads.weight() <= 100_000
    go.set()
    uploaded()
    assert len(connect(tmp_path / "nfs").list()) == 20
    assert caplog.text == ""
    assert len(cache) == 20


def test_the_wait_at_exit_ends_even_if_uploads_trickle_on(tmp_path, node, monkeypatch, uploaded, caplog):
    monkeypatch.setattr(uploads, "EXIT_TIMEOUTS", 2)
    queued, over = threading.Event(), threading.Event()
    monkeypatch.setattr(FolderRemote, "put", lambda *_, **__: queued.wait() and over.wait(0.05))
    cache = node(tmp_path / "nfs", remote_timeout=0.1)
    for name in range(400):
        cache._tiers.remotes[0].share(record.encode(entry(name)))
    queued.set()
    uploaded()
    over.set()
    assert "uploads in time" in caplog.text


def test_a_kernel_compiled_by_an_exit_handler_is_still_uploaded(folder, tmp_path):
    code = "import atexit; atexit.register(lambda: kc.Cache().insert(entry('late', 5_000_000)))"
    assert run(code, env={"KERNELCACHE_REMOTE": tmp_path / "nfs"}) == (None, "")
    assert len(connect(tmp_path / "nfs").list()) == 1


@pytest.mark.parametrize("kind", with_tiers(servers.KINDS[1:]))
@pytest.mark.parametrize("wrong", ["password", "port"])
def test_credentials_reach_no_log_report_or_error(running, kind, url, wrong, folder, cli, monkeypatch, caplog):
    url = url.replace(SECRET, f"{SECRET}/wr@ng") if wrong == "password" else url
    url = url.replace(str(running(kind).port), str(*servers.free_ports(1))) if wrong == "port" else url
    for name, value in {"REMOTE": url, "SIGNING_KEY": SECRET, "REMOTE_TOKEN": SECRET}.items():
        monkeypatch.setenv(f"KERNELCACHE_{name}", value)
    caplog.set_level("INFO", "kernelcache")
    assert kc.Cache().get_or_compile(key("a"), lambda: b"built").binary == b"built"
    assert [each.levelname for each in caplog.records].count("WARNING") == 1
    with pytest.raises(kc.CacheMissError, match="not a remote, as the remote") as caught:
        kc.Cache(strict=True).get_or_compile(key("b"), bytes)
    said = [cli(*words.split(), status=1) for words in ("doctor", "push", "pull", "ls --remote")]
    assert all(("refused: " if wrong == "password" else "Connection refused") in text for text in said), said
    said += [str(cli("doctor", "--json", status=1)), cli("ls", url, status=2), repr(kc.Cache()._tiers.settings)]
    said += [cli("why", url, status=1), cli("show", url, status=2), cli("import", url, status=1)]
    everything = "".join([*said, caplog.text, str(caught.value)])
    assert not [secret for secret in (SECRET, "wr@ng", "DUMMYKEYID") if secret in everything]


@pytest.mark.parametrize(
    "module, url", [("redis", "redis://127.0.0.1:1"), ("obstore", "s3://k:s@b?endpoint=http://127.0.0.1:1")]
)
def test_a_missing_extra_is_one_warning_that_names_it(folder, module, url):
    code = "sys.modules[sys.argv[1]] = None\nfor name in 'ab': kc.Cache().get_or_compile(key(name), bytes)"
    _, warnings = run(code, module, env={"KERNELCACHE_REMOTE": url})
    assert warnings.count("\n") == 1
    assert f"pip install 'kernelcache[{url.partition(':')[0]}]'" in warnings


def test_a_broken_client_library_is_one_warning(folder, tmp_path):
    (tmp_path / "redis.py").write_text("half_installed")
    code = "sys.path.insert(0, sys.argv[1])\nfor name in 'ab': kc.Cache().get_or_compile(key(name), bytes)"
    _, warnings = run(code, tmp_path, env={"KERNELCACHE_REMOTE": "redis://127.0.0.1:1"})
    assert warnings.count("\n") == 1
    assert "half_installed" in warnings


def test_a_cache_with_no_remote_or_a_disabled_one_imports_no_client(folder, running):
    kc.Cache().insert(entry("a"))
    code = """
    assert kc.Cache(remote="").get(key("a")) and not kc.Cache(disable=True).get(key("b"))
    assert not kc.Cache(remote="").get(key("b"))
    before = [name for name in sys.modules if name.startswith(("redis", "kernelcache.storage.remote.backends"))]
    assert not kc.Cache().get(key("b"))
    print(json.dumps([before, "redis" in sys.modules]))
    """
    env = {"KERNELCACHE_REMOTE": running("redis").fresh_url()}
    assert run(code, env=env) == ([[], True], "")


def test_the_processes_of_a_run_share_one_timeout_and_one_warning_for_each_back_off(running, tmp_path):
    (tally := tmp_path / "run").mkdir()
    url = running("redis").fresh_url()
    with Proxy(running("redis").port) as proxy:

        def process(name, **env):
            """Returns how often it has connected, and warned."""
            before = proxy.connections
            env |= {"KERNELCACHE_REMOTE": proxy.url(url), "KERNELCACHE_REMOTE_TIMEOUT": 0.5}
            env = {RUN_VARIABLE: tally, "KERNELCACHE_DIR": tmp_path / "node"} | env
            code = "try: kc.Cache().get_or_compile(key(sys.argv[1]), bytes)\nexcept kc.CacheMissError: pass"
            warnings = run(code, name, env=env)[1]
            return proxy.connections - before, warnings.count("KERNELCACHE_REMOTE_TIMEOUT")

        proxy.hang()
        assert [process(name) for name in "abc"] == [(1, 1), (0, 0), (0, 0)]
        assert process("d", KERNELCACHE_STRICT=1) == (1, 0)
        assert process("e", **{RUN_VARIABLE: None}) == (1, 1)
        # The back-off ends.
        (note,) = tally.glob("down-*")
        note.write_text(json.dumps(Outage(*json.loads(note.read_text()))._replace(until=0)))
        assert [process(name) for name in "fg"] == [(1, 1), (0, 0)]
        assert 30 < Outage(*json.loads(note.read_text())).seconds_left <= 60


def test_an_answer_to_a_strict_process_ends_the_outage_for_its_run(tmp_path, node, monkeypatch):
    shared = str(tmp_path / "shared")
    connect(shared).put(key("a").id, packed(entry("a")))
    monkeypatch.setenv(RUN_VARIABLE, str(tmp_path))
    (note := OutageNote(shared, 30.0)).begin("it hung", lambda _: 300)
    assert node(shared).get(key("a")) is None
    assert node(shared, strict=True).get(key("a"))
    assert note.read() == Outage()
