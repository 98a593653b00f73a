import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from kernelcache.cache import tiers
from kernelcache.storage.local import eviction
from kernelcache.support.table import Table
from tests.artifacts import binary, entry, key, record_files
from tests.processes import run


def test_get_insert_contains_len_clear(folder):
    cache = kc.Cache(folder)
    assert (len(cache), key("a") in cache, cache.get(key("a")), bool(cache)) == (0, False, None, True)
    stored = cache.insert(entry("a"))
    for view in (cache, kc.Cache(str(folder))):
        assert (len(view), key("a") in view, view.get(key("a")), key("b") in view) == (1, True, stored, False)
    cache.clear()
    assert (len(cache), key("a") in cache, record_files(folder)) == (0, False, [])
    cache.insert(entry("b"))
    assert kc.Cache().get(key("b")).binary == binary("b")


def test_the_first_insert_wins_in_memory_and_on_disk(folder):
    first, other = kc.Cache(), kc.Cache()
    first.insert(kc.Entry(key("a"), b"first"))
    assert [cache.insert(kc.Entry(key("a"), b"second")).binary for cache in (first, other)] == [b"first"] * 2


def test_racing_inserts_into_the_table_all_adopt_one_winner():
    table = Table(1000)
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda _: [table.insert(number, object()) for number in range(1000)], range(8)))
    assert all(each == seen[0] for each in seen)


def test_overflowing_the_table_costs_a_lookup_in_the_store(folder, monkeypatch, counted):
    monkeypatch.setattr(tiers, "TABLE_CAPACITY", 4)
    cache = kc.Cache()
    for name in [*range(10)] * 2:
        assert cache.get_or_compile(key(name), lambda name=name: binary(name)).binary == binary(name)
        assert len(cache._tiers.table) <= 4
    assert (counted("compiles"), counted("disk_hits")) == (10, 10)


def test_each_lookup_is_counted_once(folder, counted):
    built = kc.Cache().get_or_compile(key("a"), lambda: entry("a"))
    warm = kc.Cache()
    warm.get(key("a")), warm.get(key("a")), warm.get(key("b")), key("c") in warm
    assert [counted(name) for name in ("misses", "compiles", "disk_hits", "memory_hits", "errors")] == [2, 1, 1, 1, 0]
    assert counted("saved_seconds") == pytest.approx(built.compile_seconds)
    assert built.compile_seconds > 0


def test_a_failed_build_stores_nothing_and_holds_no_lock(folder):
    cache = kc.Cache()
    with pytest.raises(ZeroDivisionError):
        cache.get_or_compile(key("a"), lambda: 1 / 0)
    with pytest.raises(kc.ArgumentError, match="not the one that was asked for"):
        cache.get_or_compile(key("a"), lambda: entry("b"))
    assert len(cache) == 0
    assert not list(folder.glob("kc-v2/locks/*"))
    assert cache.get_or_compile(key("a"), lambda: b"ok").binary == b"ok"


def test_keys_differ_by_every_part_and_not_by_their_order():
    base = kc.Key({"a": "bc", "d": ""}, "t", "c")
    assert base == kc.Key({"d": "", "a": "bc"}, "t", "c")
    assert base.id == kc.Key({"d": "", "a": "bc"}, "t", "c").id
    others = [kc.Key({"ab": "c", "d": ""}, "t", "c"), kc.Key({"a": "bc"}, "t", "c"), kc.Key(base.parts, "u", "c")]
    assert len({each.id[:32] for each in (base, *others)}) == 4
    rebuilt = kc.Key(base.parts, "t", "other")
    assert rebuilt.id[:32] == base.id[:32]
    assert rebuilt.id != base.id


def test_keys_and_entries_are_immutable_and_can_go_to_a_worker():
    files = {"notes.txt": b"x"}
    stored = kc.Entry(key("a"), b"1", files=files, name="caf\udce9")
    files.clear()
    with pytest.raises(TypeError):
        stored.key.parts["source"] = "b"
    assert pickle.loads(pickle.dumps(stored)) == stored
    assert stored.files
    assert stored.name == "caf\\udce9"


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [(lambda: kc.Key("text"), "map names to text"), (lambda: kc.Key({"n": 3}), "not int")]
    + [(lambda: kc.Entry(key("a"), "text"), "binary must be bytes"), (lambda: kc.Cache().get("a"), "kernelcache.Key")]
    + [(lambda: kc.Entry(key("a"), b"", files={"../x": b""}), "file named"), (lambda: kc.Cache().insert(b""), "Entry")]
    + [
        (lambda: kc.Cache(max_size="lots"), "max_size: 'lots' is not a size"),
        (lambda: kc.jit(len, cache="x"), "Cache"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises(kc.ArgumentError, match=cause):
        misuse()


def test_a_disabled_cache_keeps_to_memory(folder, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_DISABLE", " Yes")
    cache = kc.Cache()
    cache.get_or_compile(key("a"), lambda: b"1")
    assert key("a") in cache
    assert len(cache) == 1
    assert not folder.exists()


def test_strict_mode_raises_with_the_explanation(folder):
    kc.Cache().insert(entry("a"))
    with pytest.raises(
        kc.CacheMissError, match=rf"(?s)toolchain +nvrtc 13.0.88 -> nvrtc 14.*Searched: memory, {folder}"
    ):
        kc.Cache(strict=True).get_or_compile(key("a", toolchain="nvrtc 14"), lambda: b"")


def test_any_toolchain_takes_the_newest_build_for_the_same_target(folder):
    for toolchain in ("old", "new"):
        kc.Cache().insert(entry("a", toolchain=toolchain))
    lenient = kc.Cache(toolchain="Any")
    assert [lenient.get(key("a", toolchain=each)).toolchain for each in ("other", "old")] == ["new", "old"]
    assert lenient.get(key("a", target="sm_80")) is kc.Cache().get(key("a", toolchain="other")) is None


def test_the_size_limit_holds_by_bytes_and_evicts_the_least_recently_used(folder, counted):
    limit, chance, recent = 1_000_000, random.Random(0), []
    for name in range(60):
        kc.Cache(max_size=limit).insert(entry(name, chance.choice([100, 5_000, 40_000, 120_000])))
        recent.append(name)
        if kc.Cache().get(key(used := chance.choice(recent[-12:]))):
            recent.append(recent.pop(recent.index(used)))
        held = [each for each in recent if key(each) in kc.Cache()]
        size = sum(file.stat().st_size for file in record_files(folder))
        assert held == recent[-len(held) :]
        assert size <= limit
        assert counted("evictions") == len(recent) - len(held)
        assert len(held) == len(recent) or size > limit - 121_000


def test_a_much_lower_limit_is_reached_in_many_short_transactions(folder, monkeypatch, counted):
    for name in range(450):
        kc.Cache().insert(entry(name))
    real, batches = eviction.evict, []

    def evict(*args, **options):
        evicted, is_unfinished = real(*args, **options)
        batches.append(len(evicted))
        return evicted, is_unfinished

    monkeypatch.setattr(eviction, "evict", evict)
    kc.Cache(max_size=2000).insert(entry("last"))
    assert (len(kc.Cache()), counted("evictions")) == (1, 450)
    assert max(batches) <= 200


def test_an_entry_over_the_limit_is_used_but_evicts_nothing(folder, caplog):
    cache = kc.Cache(max_size="10kB")
    cache.insert(entry("small"))
    assert cache.insert(entry("large", 20_000)) == cache.get(key("large"))
    assert len(cache) == 1
    assert "KERNELCACHE_MAX_SIZE" in caplog.text


def test_a_bad_variable_is_one_warning_and_the_default(folder):
    code = "kc.Cache(); kc.Cache().insert(entry('a')); print(len(kc.Cache()))"
    count, warnings = run(code, env={"KERNELCACHE_MAX_SIZE": "lots", "PYTHONWARNINGS": "error"})
    assert count == 1
    assert warnings.count("\n") == 1
    assert "KERNELCACHE_MAX_SIZE: 'lots' is not a size" in warnings
