"""A hit that its loader rejects is no hit, and has saved no time."""

import json
import sys

import numpy as np
import pytest

import kernelcache as kc
from tests.artifacts import key, record_files, unpacked
from tests.processes import run


def hits(counted):
    return {tier: count for tier in ("memory", "disk", "bundle", "remote") if (count := counted(f"{tier}_hits"))}


def store(cache, binary, seconds):
    with cache:
        cache.insert(kc.Entry(key("a"), binary, compile_seconds=seconds))


@pytest.mark.parametrize("tier", ["memory", "disk", "bundle", "remote"])
def test_it_is_one_miss_from_any_tier(tier, folder, tmp_path, cli, counted):
    store(kc.Cache(tmp_path / "first", remote=tmp_path / "remote"), b"bad", 60)
    cli("export", tmp_path / "all.kcb", "--dir", tmp_path / "first")
    places = {"bundle": {"bundles": tmp_path / "all.kcb"}, "remote": {"remote": tmp_path / "remote"}}
    with kc.Cache(**places.get(tier, {})) as cache:
        if tier not in places:
            cache.insert(kc.Entry(key("a"), b"bad", compile_seconds=60))
        if tier == "disk":
            cache.close()
        with cache.claim(key("a")) as claim:
            claim.reject("it does not load")
            claim.publish(b"good")
    assert (hits(counted), counted("misses"), counted("saved_seconds")) == ({}, 1, pytest.approx(0))
    assert cli("stats", "--json").items() >= {f"{tier}_hits": 0, "misses": 1, "saved_seconds": 0}.items()


def test_the_build_that_loads_in_its_place_is_the_one_hit(folder, tmp_path, counted):
    store(kc.Cache(), b"bad", 60)
    store(kc.Cache(tmp_path / "first", remote=tmp_path / "remote"), b"good", 7)
    with kc.Cache(remote=tmp_path / "remote").claim(key("a")) as claim:
        claim.reject("it does not load")
        assert claim.entry.binary == b"good"
    assert (hits(counted), counted("misses"), counted("saved_seconds")) == ({"remote": 1}, 0, pytest.approx(7))


def test_a_library_that_the_dynamic_loader_refuses_is_one_miss(folder, cli, counted):
    kc.jit(np.negative, cache=kc.Cache())(np.ones(3))
    (stored,) = (unpacked(path.read_bytes(), row["id"]) for path in record_files(folder) for row in cli("ls", "--json"))
    cli("clear", "--yes")
    kc.Cache().insert(kc.Entry(stored.key, b"no library", compile_seconds=60))
    code = "kc.jit(np.negative)(np.ones(3)); print(json.dumps(kc.stats()._asdict()))"
    assert run(code)[0].items() >= {"disk_hits": 0, "misses": 1, "errors": 1, "saved_seconds": 0}.items()


@pytest.mark.parametrize("loaded", [0, 2])
def test_a_report_counts_only_the_hits_that_loaded(loaded, folder, tmp_path):
    store(kc.Cache(), b"bad", 60)
    code = f"""
    for _ in range({loaded}): kc.Cache().get(key("a"))
    with kc.Cache().claim(key("a")) as claim:
        claim.reject("it does not load"); claim.publish(b"good")
    """
    run(code, wrapper=(sys.executable, "-m", "kernelcache", "run", "--report", tmp_path / "report.json", "--"))
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["hits"], report["misses"]) == (loaded, 1)
    assert report["saved_seconds"] == pytest.approx(60 - report["spent"]["loading"] if loaded else 0, abs=0.01)
    listed = [(each["times"], each["seconds"]) for each in report["events"] if each["outcome"] == "hit"]
    assert listed == ([(loaded, 60 * loaded)] if loaded else [])
