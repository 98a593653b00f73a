"""The adapter kit, as an outside adapter uses it."""

import re
import signal
import types
from contextlib import nullcontext

import pytest

import kernelcache as kc
from kernelcache.support import rehearsal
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


@pytest.mark.parametrize("step", ["key", "save", "load"])
def test_what_a_signal_handler_of_the_job_raises_reaches_the_job(adapter, counted, step):
    if step == "load":
        compiled(adapter, [])
    previous = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            compiled(adapter, [], **{step: lambda *_: signal.raise_signal(signal.SIGUSR1)})
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (counted("errors"), adapter.is_closed) == (0, False)


def test_a_signal_handler_may_remove_itself_before_it_raises(adapter):
    def once(number, frame):
        signal.signal(number, previous)
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, once)
    with pytest.raises(TimeoutError):
        compiled(adapter, [], key=lambda: signal.raise_signal(signal.SIGUSR1))
    assert not adapter.is_closed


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
    assert kc.Adapter(adapter.origin, cache=kc.Cache()).tuning("k", key("a"), raising(AssertionError)) == 128


def test_an_entry_that_accept_refuses_is_never_served_and_is_replaced_on_the_remote(folder, tmp_path):
    query = kc.Query(key("a"), accept=lambda entry: entry.binary != b"old", sibling=None)
    with kc.Cache(remote=tmp_path / "remote") as first:
        first.insert(kc.Entry(key("a"), b"old"))
    with kc.Cache(tmp_path / "second", remote=tmp_path / "remote") as second:
        assert second.find(query).obtain(lambda: b"new").entry.binary == b"new"
    # Its memory and its store still hold the old one.
    assert first.get(key("a")).binary == b"old"
    assert first.find(query).entry.binary == b"new"
    first.close()


def test_a_rejected_entry_does_not_come_back_from_publish(folder):
    (cache := kc.Cache()).insert(kc.Entry(key("a"), b"old"))
    with cache.claim(key("a")) as claim:
        claim.reject("it does not load")
        cache.get(key("a"))
        assert claim.publish(b"new").binary == cache.get(key("a")).binary == b"new"


def test_another_adapters_entry_is_neither_served_nor_replaced(adapter, counted):
    compiled(kc.Adapter("another"), [], save=lambda _: b"theirs")
    assert compiled(adapter, []) == "built"
    assert (adapter.is_closed, kc.Cache().get(key("a")).binary) == (True, b"theirs")


def test_memos_tunings_and_kernels_with_one_key_stay_apart(adapter):
    for _ in range(2):
        assert compiled(adapter, [], load=lambda entry: entry.binary.decode()) == "built"
        assert adapter.tuning("k", key("a"), lambda: 128) == 128
        assert [adapter.memo(name, key("a"), name.upper) for name in ("k", "flags")] == ["K", "FLAGS"]
    assert (adapter.is_closed, len(kc.Cache())) == (False, 4)


def test_a_remembered_value_is_the_same_cold_and_warm(adapter):
    assert [adapter.memo("k", key("a"), lambda: {128: (4, 2)}) for _ in range(2)] == [{"128": [4, 2]}] * 2


def test_a_tuning_result_that_accept_cannot_read_is_replaced(adapter):
    adapter.tuning("k", key("a"), lambda: 256)
    for measure in (lambda: {"block": 128}, raising(AssertionError)):
        assert adapter.tuning("k", key("a"), measure, accept=lambda best: best["block"] < 200) == {"block": 128}


def test_a_miss_is_counted_once_however_often_it_is_acquired(folder, counted):
    kc.Cache().find(kc.Query(key("a"))).publish(b"")
    kc.Cache().find(kc.Query(key("b"))).acquire().acquire().obtain(bytes)
    kc.Cache().find(kc.Query(key("c"))).bypass("it reads the clock")
    assert (counted("misses"), counted("bypassed")) == (2, 1)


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


def test_an_entry_has_its_claims_key_unless_it_is_to_keep_its_own(folder):
    with kc.Cache().claim(key("a")) as claim:
        with pytest.raises(kc.ArgumentError):
            claim.publish(kc.Entry(key("b"), b""))
        claim.publish(kc.Entry(key("b"), b""), own_key=True)
    assert (key("a") in kc.Cache(), key("b") in kc.Cache()) == (False, True)


@pytest.mark.parametrize(
    ("theirs", "ours", "fits"),
    [
        ("source, level=2", "source, level=2", True),
        ("source, *, level=2", "source, *, level=2", True),
        ("text, level=2, *, debug=False", "source, /, *rest, **more", True),
        ("source, level=0", "source, level=2", False),
        ("source, level=2", "source, level", False),
        ("source, *, level=2", "source, level=2", False),
        ("source, level=2", "source, *, level=2", False),
        ("source, level=2", "source, *rest", False),
        ("source", "source, *, level=2", False),
    ],
)
def test_a_wrapper_must_take_each_call_as_the_library_does(adapter, theirs, ours, fits):
    library = types.ModuleType("library")
    library.build = eval(f"lambda {theirs}: 'theirs'")
    with nullcontext() if fits else pytest.raises(kc.NotRecognised, match=re.escape(f"it takes ({theirs})")):
        adapter.wrap((library, "build", eval(f"lambda original, {ours}: 'ours'")))
    assert library.build("k") == ("ours" if fits else "theirs")


def test_wrapping_twice_wraps_once(adapter):
    library = types.ModuleType("library")
    library.build = lambda source: source
    for _ in range(2):
        adapter.wrap((library, "build", lambda original, source: f"({original(source)})"))
    assert library.build("k") == "(k)"


@pytest.mark.parametrize("text", ["as it was", "edited"])
def test_nothing_is_stored_if_an_input_file_is_written_during_the_compile(adapter, counted, tmp_path, text):
    (header := tmp_path / "header").write_text("as it was")

    def compile_it(build):
        files = kc.InputFiles()
        return compiled(adapter, [], key=lambda: key(files.digest(header)), build=build, reads=files)

    def editing():
        (new := tmp_path / "new").write_text(text)
        new.replace(header)
        return "mixed"

    assert (compile_it(editing), counted("bypassed")) == ("mixed", 1)
    header.write_text("as it was")
    assert [compile_it(lambda: "built") for _ in range(2)] == ["built", "loaded built"]


@pytest.mark.parametrize("name", ["missing", "."])
def test_an_input_that_is_no_file_is_a_bypass(adapter, counted, tmp_path, name):
    assert compiled(adapter, [], key=lambda: key(kc.InputFiles().digest(tmp_path / name))) == "built"
    assert (counted("bypassed"), adapter.is_closed) == (1, False)


def test_a_loaded_file_is_known_by_the_content_that_was_loaded(adapter, tmp_path):
    for name in ("one", "copy"):
        (tmp_path / name).write_bytes(b"old")
    of_one, of_copy = (adapter.loaded_file(tmp_path / name) for name in ("one", "copy"))
    old = of_one()
    assert adapter.loaded_file(tmp_path / "copy")() == old

    (later := tmp_path / "later").write_bytes(b"old")
    not_yet_hashed = adapter.loaded_file(later)
    for name in ("one", "copy", "later"):
        (tmp_path / name).write_bytes(b"newer")
    assert of_one() == of_copy() == old != adapter.loaded_file(tmp_path / "one")()
    with pytest.raises(kc.Uncacheable, match="replaced"):
        not_yet_hashed()


@pytest.mark.parametrize(("target", "capability"), [("", None), ("sm_90a", (9, 0)), ("sm_103", (10, 3))])
def test_it_gives_prewarms_target(adapter, monkeypatch, target, capability):
    monkeypatch.setenv(rehearsal.TARGET_VARIABLE, target)
    assert adapter.prewarm_capability() == capability
