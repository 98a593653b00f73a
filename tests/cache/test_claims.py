"""Cache.claim: publishing, roles, siblings, and what is counted."""

import dataclasses
import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from tests.artifacts import entry, key

pytestmark = pytest.mark.interpreter


def locks_in(folder):
    return list(folder.glob("kc-v2/locks/*"))


def test_a_miss_is_published_and_then_hits(folder, tmp_path, counted, cli):
    (tmp_path / "k.ptx").write_text("ptx")
    with (
        kc.Cache(folder) as cache,
        cache.claim(key("a"), name="gemm", origin="mylib", details={"tile": "128"}) as claim,
    ):
        assert claim.entry is None
        assert claim.publish(b"cubin", files={"k.ptx": tmp_path / "k.ptx", "log": bytearray(b"l")}) is claim.entry
    with kc.Cache().claim(key("a")) as claim:
        claim.entry.write_to(tmp_path / "out")
        claim.entry.write_to(str(tmp_path / "out.ptx"), "k.ptx")
        assert claim.publish(b"later").binary == b"cubin"
    assert [(tmp_path / name).read_bytes() for name in ("out", "out.ptx")] == [b"cubin", b"ptx"]
    assert (claim.entry.name, claim.entry.origin, claim.entry.details) == ("gemm", "mylib", {"tile": "128"})
    assert pickle.loads(pickle.dumps(claim.entry)).details == {"tile": "128"}
    assert [counted(name) for name in ("misses", "compiles", "disk_hits", "errors")] == [1, 1, 1, 0]
    assert [row["origin"] for row in cli("ls", "--origin", " MyLib", "--json")] == ["mylib"]
    assert cli("ls", "--origin", "jit", "--json") == []
    assert not locks_in(folder)


@pytest.mark.parametrize(
    ("end", "counts"),
    [
        (lambda claim: claim.publish(b""), [1, 1, 0]),
        (lambda claim: claim.bypass("it reads the clock"), [0, 0, 1]),
        (lambda claim: claim.release(), [1, 0, 0]),
    ],
)
def test_each_ending_is_one_event_and_works_from_any_thread(folder, counted, end, counts):
    claim = kc.Cache().claim(key("a"))
    assert locks_in(folder)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(end, claim).result()
    claim.release(), claim.bypass("again")
    assert [counted(name) for name in ("misses", "compiles", "bypassed")] == counts
    assert not locks_in(folder)


def test_a_dropped_claim_frees_its_lock_without_the_collector(folder):
    gc.disable()
    try:
        kc.Cache().claim(key("a"))
        assert not locks_in(folder)
    finally:
        gc.enable()


def test_details_explain_a_miss_under_an_opaque_key(folder, cli):
    def claim(cache, digest, block):
        return cache.claim(kc.Key({"digest": digest}), name="k", details={"BLOCK": block, "warps": "4"})

    claim(kc.Cache(), "1f", "128").publish(b"")
    with pytest.raises(kc.CacheMissError, match=r"BLOCK +128 -> 256"):
        claim(kc.Cache(strict=True), "2e", "256")
    published = claim(kc.Cache(), "2e", "256").publish(b"")
    assert "128 -> 256" in cli("why", "k")
    assert "BLOCK" in cli("show", published.id)
    assert cli("show", published.id, "--json")["details"] == {"BLOCK": "256", "warps": "4"}


def test_the_latest_tuning_result_wins_but_a_process_keeps_its_first(folder, tmp_path, counted):
    with kc.Cache(remote=tmp_path / "nfs", remote_timeout=30, strict=True) as cache:
        for result in range(10):
            cache.claim(key("a"), role="tuning").publish(bytes([result]))
        assert cache.claim(key("a"), role="tuning").entry.binary == bytes([0])
    assert kc.Cache().get(key("a")).binary == bytes([9])
    assert kc.Cache(tmp_path / "other", remote=tmp_path / "nfs", remote_timeout=30).get(key("a")).binary == bytes([9])
    assert counted("misses") == 0


def test_an_inserted_tuning_result_replaces_only_an_earlier_one_in_the_remote(folder, tmp_path):
    def node(name):
        return kc.Cache(tmp_path / name, remote=tmp_path / "nfs", remote_timeout=30)

    for created in (2, 3, 1):
        with node(str(created)) as cache:
            cache.insert(kc.Entry(key("a"), bytes([created]), role="tuning", created=created))
    assert node("fresh").get(key("a")).binary == bytes([3])


def test_a_subclass_of_entry_can_be_published(folder):
    @dataclasses.dataclass(frozen=True)
    class Annotated(kc.Entry):
        note: str = ""

    assert kc.Cache().get_or_compile(key("a"), lambda: Annotated(key("a"), b"", "mine")).note == "mine"


def test_writing_over_a_file_keeps_its_mode(tmp_path):
    (tmp_path / "program").touch(0o700)
    entry("a").write_to(tmp_path / "program")
    assert (tmp_path / "program").stat().st_mode & 0o777 == 0o700


def test_an_executable_file_comes_back_executable(folder, tmp_path):
    (tmp_path / "program").touch(0o755), (tmp_path / "notes").touch(0o644)
    kc.Cache().claim(key("a")).publish(tmp_path / "program", files={"notes": tmp_path / "notes"})
    for name in (None, "notes"):
        kc.Cache().get(key("a")).write_to(tmp_path / f"out {name}", name)
        assert bool((tmp_path / f"out {name}").stat().st_mode & 0o100) == (name is None)


def test_a_compile_with_no_key_is_counted_and_allowed_in_strict_mode(folder, counted):
    kc.Cache(strict=True).bypass("it reads the clock", name="k", origin="mylib")
    assert (counted("bypassed"), counted("misses")) == (1, 0)


def test_a_miss_under_a_digest_blames_no_target(folder):
    kc.Cache().insert(kc.Entry(kc.Key({"digest": "1f"}), b"", name="k", built_for="sm_90"))
    with pytest.raises(kc.CacheMissError, match="1f -> 2e") as caught:
        kc.Cache(strict=True).claim(kc.Key({"digest": "2e"}), name="k")
    assert "sm_90" not in str(caught.value)


def test_a_broken_folder_of_locks_costs_no_wait(folder):
    (folder / "kc-v2").mkdir(parents=True)
    (folder / "kc-v2/locks").symlink_to(folder / "absent")
    assert kc.Cache().get_or_compile(key("a"), lambda: b"built").binary == b"built"


def test_push_and_pull_carry_only_later_tuning_results(folder, tmp_path, cli):
    def tune(store, result):
        kc.Cache(store).claim(key("a"), role="tuning").publish(result)

    other = ("--dir", tmp_path / "other")
    tune(folder, b"early"), tune(tmp_path / "other", b"late")
    assert "Pushed 1" in cli("push", tmp_path / "nfs")
    assert "Pulled 0" in cli("pull", tmp_path / "nfs", *other)
    assert "Pushed 1" in cli("push", tmp_path / "nfs", *other)
    assert "Pushed 0" in cli("push", tmp_path / "nfs")
    assert "Pulled 1" in cli("pull", tmp_path / "nfs")
    assert kc.Cache().get(key("a")).binary == b"late"


def test_a_memo_travels_but_is_hidden_uncounted_and_never_raises(folder, tmp_path, counted, cli):
    kc.Cache(strict=True).claim(key("a"), name="headers", role="memo").publish(b"a.h")
    assert cli("ls", "--json") == cli("why", "--json") == []
    assert [row["role"] for row in cli("ls", "--all", "--json")] == ["memo"]
    cli("export", tmp_path / "b.kcb")
    assert kc.Cache(tmp_path / "other", bundles=tmp_path / "b.kcb").claim(key("a"), role="memo").entry.binary == b"a.h"
    assert [counted(name) for name in ("misses", "compiles", "bundle_hits")] == [0, 0, 0]


@pytest.mark.parametrize("options", [{}, {"disable": True}])
def test_siblings_all_hit_in_any_order(folder, options, counted):
    cache = kc.Cache(**options)

    def graph(guard):
        with cache.claim(key("a"), accept=lambda entry: entry.binary == guard) as claim:
            return claim.entry or claim.publish(guard)

    first = [graph(guard) for guard in (b"x", b"y", b"z")]
    if not options:
        cache.close()
    assert [graph(guard) for guard in (b"y", b"x", b"z")] == [first[1], first[0], first[2]]
    assert counted("compiles") == len(cache) == 3
    assert kc.Cache(toolchain="any").get(key("a")) is None


def test_two_nodes_siblings_never_collide_and_equal_ones_are_one(folder, tmp_path, cli):
    for node, guard in enumerate((b"x", b"y", b"y")):
        with kc.Cache(tmp_path / str(node), remote=tmp_path / "nfs", remote_timeout=30) as cache:
            cache.claim(key("a"), accept=lambda _: False).publish(guard)
    assert "Pulled 2" in cli("pull", tmp_path / "nfs")
    short_ids = [line.split()[0] for line in cli("ls").splitlines()[1:]]
    assert {cli("show", each, "-o", "-") for each in short_ids} == {"x", "y"}


def test_a_rejected_entry_is_replaced(folder, tmp_path, caplog, cli):
    with kc.Cache(remote=tmp_path / "nfs", remote_timeout=30) as cache:
        cache.insert(entry("a"))
    with kc.Cache(remote=tmp_path / "nfs", remote_timeout=30) as cache, cache.claim(key("a")) as claim:
        claim.reject("it does not load")
        assert claim.entry is None
        claim.publish(b"sound")
    assert kc.Cache().get(key("a")).binary == b"sound"
    assert kc.Cache(tmp_path / "other", remote=tmp_path / "nfs", remote_timeout=30).get(key("a")).binary == b"sound"
    assert "it does not load" in caplog.text


def test_a_hit_that_two_refuse_is_taken_back_once(folder, tmp_path, counted):
    def refuse(_):
        raise kc.LoadError("it is bad")

    with kc.Cache(tmp_path / "first", remote=tmp_path / "nfs", remote_timeout=30) as cache:
        cache.insert(entry("a")), cache.insert(entry("b"))
    with kc.Cache(remote=tmp_path / "nfs", remote_timeout=30) as cache, cache.claim(key("a")) as claim:
        assert cache.find(kc.Query(key("b"))).entry
        cache.find(kc.Query(key("a"), load=refuse))
        claim.reject("it does not load")
    assert counted("remote_hits") == 1


def test_without_the_lock_nobody_waits(folder):
    both = threading.Barrier(2, timeout=60)

    def rank(_):
        with kc.Cache().claim(key("a"), lock=False) as claim:
            return claim.publish(bytes([both.wait()])).binary

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(rank, range(2)))) == 1


def test_a_child_forked_inside_a_claim_does_not_end_it(folder):
    with kc.Cache().claim(key("a")) as claim:
        if (child := os.fork()) == 0:
            claim.release()
            os._exit(0)
        os.waitpid(child, 0)
        assert locks_in(folder)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda cache, _: cache.claim("a"), "kernelcache.Key"),
        (lambda cache, _: cache.claim(key("a"), details={"tile": 128}), "'tile'.* not int"),
        (lambda cache, _: cache.claim(key("a"), role="other"), "kernel, tuning, memo"),
        (lambda cache, _: cache.claim(key("a"), accept=True), "function"),
        (lambda cache, _: cache.claim(key("a")).publish("k.cubin"), "pathlib.Path"),
        (lambda cache, here: cache.claim(key("a")).publish(here / "absent"), "absent cannot be published: No such"),
        (lambda cache, here: cache.claim(key("a")).publish(here), "not a plain file"),
        (lambda cache, _: cache.claim(key("a")).publish(b"", files={"binary": b""}), "named 'binary'"),
        (lambda cache, _: cache.claim(key("a")).publish(b"", files={"../x": b""}), "file named"),
        (lambda cache, _: cache.claim(key("a")).publish(entry("b")), "not the one that was asked for"),
        (lambda cache, _: cache.claim(key("a")).reject("no"), "has an entry"),
        (lambda _, here: entry("a").write_to(here / "out", "absent"), "no file 'absent'"),
    ],
)
def test_misuse_is_named_and_stores_nothing(folder, tmp_path, misuse, cause):
    with pytest.raises(kc.ArgumentError, match=cause):
        misuse(kc.Cache(), tmp_path)
    assert len(kc.Cache()) == 0
