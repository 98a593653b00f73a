"""Stores and bundles as each released format version wrote them. They must open for good, so never rewrite one."""

import shutil
from pathlib import Path

import pytest

import kernelcache as kc

VERSIONS = sorted(Path(__file__).parent.glob("v*"))
PLAIN = kc.Key({"source": "plain"}, "sm_90", "other 1.0")


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def released(request, folder):
    return shutil.copytree(request.param, folder)


def test_the_store_opens_whole(released, cli):
    assert cli("verify", "--json").items() >= {"checked": 3, "damaged": []}.items()
    assert cli("stats", "--json").items() >= {"compiles": 2, "entries": 3}.items()
    assert kc.Cache().get(PLAIN) == kc.Entry(PLAIN, b"plain binary", name="plain", files={"notes.txt": b"notes"})


def test_the_bundle_opens_whole_and_its_recipes_rebuild(released, tmp_path):
    bundle, cache = released / "bundle.kcb", kc.Cache(tmp_path / "empty")
    assert kc.Cache(tmp_path / "empty", bundles=bundle).get(PLAIN).binary == b"plain binary"
    report = kc.prewarm("sm_80", from_bundle=bundle, cache=cache)
    assert (report.compiled, [name for name, _, _ in report.left_out]) == (2, ["plain"])
    assert kc.jit(lambda x: (x * 2).sum(-1), cache=cache).compile(kc.Spec((9, 9), "float32"), target="sm_80").cache_hit


def test_version_2_keeps_what_it_added(folder, tmp_path, cli):
    remote = shutil.copytree(VERSIONS[1] / "remote", tmp_path / "remote")
    cache = kc.Cache(remote=remote, signing_key="released", strict=True)
    large = cache.claim(kc.Key({"source": "compressed"})).entry
    assert (large.binary, large.files["notes.txt"]) == (b"compressed " * 100_000, b"notes")
    assert (large.origin, large.details) == ("mylib", {"tile": "128"})
    for guard in (b"x", b"y"):
        assert cache.claim(
            kc.Key({"source": "siblings"}), accept=lambda entry, guard=guard: entry.binary == guard
        ).entry
    for role in ("tuning", "memo"):
        assert cache.claim(kc.Key({"source": role}), role=role).entry.role == role


def test_a_strict_miss_after_an_upgrade_names_the_way_out(tmp_path):
    cache = kc.Cache(tmp_path / "empty", bundles=VERSIONS[0] / "bundle.kcb", strict=True)
    with pytest.raises(kc.CacheMissError, match=r"Another version of kernelcache .*prewarm --target sm_90 --from"):
        kc.jit(lambda x: (x * 2).sum(-1), cache=cache).compile(kc.Spec((9, 9), "float32"), target="sm_90")
