"""The adapter kit, as an outside adapter uses it."""

import types

import pytest

import kernelcache as kc
from tests.artifacts import key, record_files


@pytest.fixture
def adapter(folder, request):
    """Has an origin of its own, since a fault closes one for the life of the process."""
    return kc.Adapter(request.node.name)


def compiled(adapter, builds, **changes):
    steps = {
        "key": lambda: key("a"),
        "build": lambda: builds.append(1) or "built",
        "save": str.encode,
        "load": lambda entry: f"loaded {entry.binary.decode()}",
    }
    return adapter.run("k", **steps | changes)


def raising(error):
    def step(*_):
        raise error

    return step


def test_it_builds_once_and_then_loads(adapter, counted):
    builds = []
    assert [compiled(adapter, builds) for _ in range(2)] == ["built", "loaded built"]
    assert (builds, counted("misses"), counted("memory_hits")) == ([1], 1, 1)


def test_a_hit_is_counted_only_after_its_load(adapter, counted):
    kc.Cache().insert(kc.Entry(key("a"), b"old"))
    assert compiled(adapter, [], load=lambda _: counted("disk_hits")) == 0
    assert counted("disk_hits") == 1


def test_an_entry_that_does_not_load_is_replaced_and_why_says_so(adapter, counted, cli):
    kc.Cache().insert(kc.Entry(key("a"), b"\xff"))
    assert compiled(adapter, []) == "built"
    assert kc.Cache().get(key("a")).binary == b"built"
    assert (counted("misses"), counted("errors"), adapter.is_closed) == (1, 1, False)
    assert "did not load" in cli("why")


@pytest.mark.parametrize("step", ["key", "save"])
def test_uncacheable_is_a_bypass_and_any_other_exception_closes_the_origin(adapter, counted, step):
    assert compiled(adapter, [], **{step: raising(kc.Uncacheable("it reads the clock"))}) == "built"
    assert (counted("bypassed"), counted("errors"), adapter.is_closed) == (1, 0, False)
    assert compiled(adapter, [], **{step: raising(KeyError("seam"))}) == "built"
    assert compiled(adapter, []) == "built"
    assert (counted("bypassed"), counted("errors"), len(kc.Cache())) == (3, 1, 0)


def test_an_argument_that_the_library_refuses_too_is_no_fault_of_the_adapter(adapter):
    with pytest.raises(TypeError, match="the library's"):
        compiled(adapter, [], key=raising(TypeError("ours")), build=raising(TypeError("the library's")))
    assert not adapter.is_closed


def test_strict_mode_raises_unless_the_entry_is_not_required(adapter, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    with pytest.raises(kc.CacheMissError):
        compiled(adapter, [])
    assert compiled(adapter, [], required=False) == "built"


def test_several_files_are_saved_by_name(adapter):
    compiled(adapter, [], save=lambda _: {"binary": b"1", "k.ptx": b"2"})
    assert compiled(adapter, [], load=lambda entry: (entry.binary, dict(entry.files))) == (b"1", {"k.ptx": b"2"})


def test_a_memo_keeps_a_result_but_not_none(adapter, counted):
    results = iter([None, {"avx": True}])
    assert [adapter.memo("probe", key("a"), results.__next__) for _ in range(3)] == [None, *[{"avx": True}] * 2]
    assert (counted("misses"), counted("bypassed")) == (0, 0)


def test_a_tuning_result_that_does_not_fit_is_replaced(adapter):
    assert adapter.tuning("k", key("a"), lambda: 256) == 256
    assert adapter.tuning("k", key("a"), lambda: 128, accept=lambda block: block < 200) == 128
    assert adapter.tuning("k", key("a"), raising(AssertionError)) == 128
    assert kc.Cache().get(key("a")).binary == b"128"


def test_an_entry_that_accept_refuses_does_not_come_back_from_publish(folder):
    (cache := kc.Cache()).insert(kc.Entry(key("a"), b"old"))
    query = kc.Query(key("a"), accept=lambda entry: entry.binary != b"old", sibling=None)
    assert cache.find(query).obtain(lambda: b"new") == (kc.Cache().get(key("a")), True)
    assert cache.get(key("a")).binary == b"new"


def test_a_scope_ends_the_claims_of_a_compile_that_failed(adapter, counted):
    with pytest.raises(SyntaxError), adapter.scope():
        kept = adapter.find(kc.Query(key("a"))).acquire()
        raise SyntaxError
    assert (kept.entry, counted("misses")) == (None, 1)


def test_find_neither_counts_a_miss_nor_raises_and_the_miss_has_its_reason(folder, counted):
    kc.Cache().insert(kc.Entry(key("a"), b"whole"))
    (path,) = record_files(folder)
    path.write_bytes(path.read_bytes()[:-1])
    claim = kc.Cache(strict=True).find(kc.Query(key("a")))
    assert (claim.entry, counted("misses")) == (None, 0)
    assert "cut short" in claim.reason
    with pytest.raises(kc.CacheMissError, match="cut short"):
        claim.acquire()


def test_an_entry_may_have_more_key_parts_than_its_claim_but_no_others(folder):
    asked = kc.Key({"source": "a"})
    with kc.Cache().claim(asked) as claim:
        with pytest.raises(kc.ArgumentError):
            claim.publish(kc.Entry(kc.Key({"source": "b", "headers": "h"}), b""))
        whole = claim.publish(kc.Entry(kc.Key({"source": "a", "headers": "h"}), b"")).key
    assert (asked in kc.Cache(), whole in kc.Cache()) == (False, True)


def test_wrapping_twice_wraps_once(adapter):
    library = types.ModuleType("library")
    library.build = lambda source: source
    for _ in range(2):
        adapter.wrap((library, "build", lambda original, source: f"({original(source)})"))
    assert library.build("k") == "(k)"
