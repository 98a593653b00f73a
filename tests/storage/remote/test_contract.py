"""What every back end must do, against its real server."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.entries.run_entries import is_run_data
from tests.artifacts import binary, entry, key, noise, packed, record_file
from tests.processes import run
from tests.remote_fixtures import tier_of, with_tiers
from tests.servers import CONTRACT_KINDS, SECRET, connect

STORING = """
right = all(kc.Cache().get_or_compile(key(name), lambda: binary(name)).binary == binary(name) for name in "ab")
"""
COMPILING = """
@kc.jit
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)

right = bool(np.allclose(softmax(np.ones((3, 4), "float32")), 0.25))
softmax.compile(kc.Spec((3, 4), "float32"), target="sm_90")
"""
COUNTS = """
print(json.dumps([right, kc.stats().compiles, kc.stats().remote_hits, kc.stats().disk_hits, kc.stats().errors]))
"""


@pytest.fixture(params=with_tiers(CONTRACT_KINDS))
def kind(request):
    return request.param


def put(remote, *entries):
    return [remote.put(each.id, packed(each)) for each in entries]


def damage(kind, running, url, entry_id):
    """The service takes no bad record, so its disk is where one comes from."""
    if kind == "service":
        record_file(running(kind).store, entry_id).write_bytes(b"rubbish")
    else:
        connect(url).put(entry_id, b"rubbish", replace=True)


@pytest.mark.parametrize("size", [0, 1000, 12_000_000])
def test_a_record_comes_back_as_it_went_in(url, size):
    remote, stored = connect(url), kc.Entry(key("a"), noise(size))
    assert remote.get(stored.id) is None
    assert remote.list() == []
    assert put(remote, stored) == [True]
    assert connect(url).get(stored.id) == packed(stored)


def test_a_part_of_a_record_is_as_much_as_there_is(url):
    remote, data = connect(url), packed(entry("a"))
    assert remote.read_part(key("a").id, 0, 10) == b""
    remote.put(key("a").id, data)
    for start, stop in ((0, 10), (7, 300), (len(data) - 1, 99_999), (len(data), 99_999), (50_000, 99_999)):
        assert remote.read_part(key("a").id, start, stop) == data[start:stop]


def test_many_threads_share_one_client(url):
    remote, entries = connect(url), [entry(name) for name in range(128)]
    with ThreadPoolExecutor(len(entries)) as pool:
        assert all(pool.map(lambda each: remote.put(each.id, packed(each)), entries))
        assert list(pool.map(remote.get, (each.id for each in entries))) == list(map(packed, entries))
    assert len(connect(url).list()) == len(entries)
    remote.remove([each.id for each in entries])
    assert remote.list() == []


def test_the_first_upload_stays(url):
    remote, first = connect(url), entry("a")
    assert put(remote, first, kc.Entry(key("a"), b"other")) == [True, False]
    assert remote.get(first.id) == packed(first)


def test_racing_writers_leave_one_whole_record(url):
    remote = connect(url)
    records = [packed(kc.Entry(key("a"), binary(number, 200_000))) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda data: (remote.put(key("a").id, data), remote.get(key("a").id)), records))
    assert any(stored for stored, _ in seen)
    assert all(data in records for _, data in seen)
    assert len(remote.list()) == 1


def test_listing_gives_all_or_the_builds_of_one_kernel(url):
    remote, builds = connect(url), [entry("a"), entry("a", toolchain="nvrtc 12.9")]
    # Its id starts as theirs do.
    neighbour = next(entry(name) for name in range(9999) if key(name).id[:2] == builds[0].id[:2])
    put(remote, *builds, neighbour)
    assert {each.id: each.bytes for each in remote.list()} == {
        each.id: len(packed(each)) for each in (*builds, neighbour)
    }
    assert all(abs(each.time - time.time()) < 300 for each in remote.list())
    assert {each.id for each in remote.list(builds[0].id[:32])} == {each.id for each in builds}
    assert remote.list(key("absent").id[:32]) == []


def test_removing_takes_only_what_is_named(url):
    remote, kept = connect(url), entry("a", toolchain="nvrtc 12.9")
    put(remote, entry("a"), kept)
    remote.remove([])
    remote.remove([key("a").id, key("absent").id])
    remote.sweep()
    assert [each.id for each in remote.list()] == [kept.id]
    assert remote.get(key("a").id) is None
    assert put(remote, entry("a")) == [True]


def test_what_one_process_compiles_another_with_an_empty_store_does_not(kind, url, tmp_path):
    def job(store):
        # A back end sees only records, so one of them gets those of real compilers.
        return run(
            (COMPILING if kind == "service" else STORING) + COUNTS,
            env={"KERNELCACHE_REMOTE": url, "KERNELCACHE_DIR": tmp_path / store},
        )

    assert job("a") == ([True, 2, 0, 0, 0], "")
    assert job("b") == ([True, 0, 2, 0, 0], "")
    assert job("b") == ([True, 0, 0, 2, 0], "")


def test_a_damaged_entry_is_not_used_and_is_replaced(kind, running, url, node, uploaded):
    put(connect(url), entry("a"))
    damage(kind, running, url, key("a").id)
    assert node(url).get_or_compile(key("a"), lambda: b"rebuilt").binary == b"rebuilt"
    uploaded()
    assert node(url).get(key("a")).binary == b"rebuilt"


def test_another_toolchains_build_serves_only_when_asked_for(url, node):
    put(connect(url), entry("a", toolchain="nvrtc 12.9"))
    assert node(url).get(key("a")) is None
    assert node(url, toolchain="any").get(key("a")).toolchain == "nvrtc 12.9"
    assert node(url, toolchain="any").get(key("a", target="sm_80")) is None
    with pytest.raises(kc.CacheMissError, match=r"nvrtc 12.9 -> nvrtc 13.0.88(.|\n)*TOOLCHAIN=any") as caught:
        node(url, strict=True).get_or_compile(key("a"), bytes)
    assert SECRET not in str(caught.value)


def test_a_read_only_node_hits_and_uploads_nothing(url, node, uploaded, counted):
    put(connect(url), entry("a"))
    cache = node(url, remote_read_only=True)
    assert key("a") in cache
    assert len(cache) == 0
    assert counted("remote_hits") == 0
    assert cache.get(key("a"))
    assert cache.insert(entry("b"))
    assert len(cache) == 2
    uploaded()
    assert len(connect(url).list()) == 1
    assert (counted("remote_hits"), counted("uploads")) == (1, 0)


@pytest.mark.parametrize(
    "kind, method",
    [("redis", "spawn"), *(pytest.param(each, "fork", marks=tier_of(each)) for each in CONTRACT_KINDS)],
)
def test_workers_fetch_and_upload_after_their_parent_has(url, folder, tmp_path, method):
    """Leaving the pool's block ends its workers with SIGTERM."""
    (tmp_path / "job.py").write_text(
        """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import kernelcache as kc

def work(name):
    kc.Cache().get_or_compile(kc.Key({"source": name}), lambda: b"x" * 300_000)
    return kc.stats().errors

if __name__ == "__main__":
    work("parent")
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2) as pool:
        assert pool.map(work, "abc") == [0] * 3
    with ProcessPoolExecutor(1, context) as pool:
        assert list(pool.map(work, "de")) == [0] * 2
"""
    )
    code = "os.execv(sys.executable, [sys.executable, '-W', 'ignore::DeprecationWarning', *sys.argv[1:]])"
    assert run(code, tmp_path / "job.py", method, env={"KERNELCACHE_REMOTE": url}) == (None, "")
    assert {kc.Key({"source": name}).id for name in ("parent", *"abcde")} <= connect(url).entries().keys()


def test_a_child_forked_while_the_client_is_being_imported_does_not_hang(url, folder):
    code = """
    kc.Cache().insert(entry("a"))
    if not (child := os.fork()):
        signal.alarm(100)
        os._exit(kc.Cache().get(key("b")) is not None or kc.stats().errors)
    print(os.waitpid(child, 0)[1])
    """
    assert run(code, env={"KERNELCACHE_REMOTE": url})[0] == 0


def test_push_ls_pull_and_prune(url, folder, tmp_path, cli, monkeypatch):
    for each in (entry("soft"), entry("softer", 5000, target="sm_80"), entry("hard", target="tpu")):
        kc.Cache().insert(each)
    assert "Pushed 2 entries" in cli("push", url, "--name", "soft*")
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    assert "; 2 already there" in cli("push", "-j", 2)
    assert [row["name"] for row in cli("ls", "--remote", "--sort", "name", "--json")] == ["hard", "soft", "softer"]
    assert "hard" in cli("ls", "--target", "tpu", "--remote", url)
    other = ("--dir", tmp_path / "other")
    assert "Pulled 1 entry" in cli("pull", *other, "--target", "8.0")
    assert "Pulled 2 entries" in cli("pull", *other)
    assert "; 3 already there" in cli("pull", *other)
    assert cli("verify", "--json", *other)["checked"] == 3
    assert "--max-size or a filter" in cli("prune", "--remote", status=2)
    assert cli("prune", "--remote", "--older-than", "1d", "--json") == []
    assert "softer" in cli("prune", "--remote", "--target", "sm_80", "--dry-run")
    assert [row["name"] for row in cli("prune", "--remote", "--target", "sm_80", "--json")] == ["softer"]
    cli("rm", "--remote", key("hard", target="tpu").id[:8])
    assert "Removed 1 entry" in cli("prune", "--remote", "--max-size", "10")
    assert [is_run_data(each.id) for each in connect(url).list()] == [True]
    assert len(cli("ls", "--json")) == 3


@pytest.mark.parametrize("kind", ["redis", "service"])
def test_a_target_filter_brings_the_tuning_results_of_its_kernels(url, folder, tmp_path, cli):
    with kc.Cache() as cache:
        for name, target in (("gemm", "sm_90"), ("scan", "sm_80")):
            cache.insert(kc.Entry(key(name, target), b"", name=name, origin="triton"))
            cache.insert(kc.Entry(key(name, ""), b"", name=name, origin="triton", role="tuning"))
    assert "Pushed 2 entries" in cli("push", url, "--target", "sm_90")
    cli("push", url)
    cli("pull", url, "--target", "sm_80", "--dir", tmp_path / "node")
    pulled = cli("ls", "--json", "--dir", tmp_path / "node")
    assert sorted((row["name"], row["target"]) for row in pulled) == [("scan", ""), ("scan", "sm_80")]


def test_doctor_finds_that_it_answers_and_shows_no_secret(url, folder, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    put(connect(url), entry("a"))
    said = cli("doctor")
    assert "answers in" in said
    assert SECRET not in said


def test_push_repairs_what_pull_cannot_copy(kind, running, url, folder, tmp_path, cli):
    for name in "ab":
        kc.Cache().insert(entry(name))
    cli("push", url)
    damage(kind, running, url, key("a").id)
    assert len(cli("ls", "--remote", url, "--json")) == 2
    said = cli("pull", url, "--dir", tmp_path / "other", status=1)
    assert f"Not copied: {key('a').id[:8]}" in said
    assert "Pulled 1 entry" in said
    assert "Pushed 1 entry" in cli("push", url)
    assert "Pulled 1 entry" in cli("pull", url, "--dir", tmp_path / "other")


def test_a_name_stays_text_in_a_terminal(url, folder, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    name = "<script>\"'\n\x1b[31m[bold]"
    kc.Cache().insert(kc.Entry(key("a", target=name), b"", name=name))
    said = cli("push", url) + cli("ls", "--remote", url, color=True) + cli("why", "--remote", name, color=True)
    assert "<script>\"'\\n\\x1b[31m[bold]" in said
    assert "\x1b[31m" not in said
    assert cli("ls", "--remote", url, "--json")[0]["name"] == name
