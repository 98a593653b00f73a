"""Stores, bundles and remotes as each release wrote them. They must open for good, so never rewrite one."""

import shutil
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.entries.signing import parse_private_key, public_key_of
from tests.processes import ROOT, run
from tests.released import job
from tests.released.frozen import RELEASES, copy_of, records_in, run_job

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


@pytest.mark.parametrize("place", ["store", "bundle.kcb", "remote"])
@pytest.mark.parametrize("release", RELEASES)
def test_the_job_of_a_release_finds_every_record(release, place, folder, tmp_path, cli, monkeypatch):
    copy = copy_of(release, place, folder if place == "store" else tmp_path / place)
    before = records_in(copy)
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", job.SHARED_KEY)
    if place == "remote":
        monkeypatch.setenv("KERNELCACHE_REMOTE", str(copy))
        cli("migrate", "--remote")
    elif place == "bundle.kcb":
        monkeypatch.setenv("KERNELCACHE_BUNDLES", str(copy))
    assert run_job(release, tmp_path, monkeypatch) == 0
    if place != "store":
        cli(*(["pull"] if place == "remote" else ["import", copy]))
    assert cli("verify", "--json").items() >= {"checked": RELEASES[release], "damaged": [], "leftovers": 0}.items()
    assert records_in(copy) >= before
    assert records_in(folder) <= before


@pytest.mark.parametrize("release", RELEASES)
def test_a_bundle_of_a_release_needs_its_key_and_can_be_exported_again(release, folder, tmp_path, cli, monkeypatch):
    bundle = copy_of(release, "bundle.kcb", tmp_path / "old.kcb")
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", "another")
    assert "signed" in cli("import", bundle, status=1)
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", job.SHARED_KEY)
    cli("export", tmp_path / "new.kcb", "--bundle", bundle)
    assert records_in(tmp_path / "new.kcb") == records_in(bundle)
    origins = {row["name"]: row["origin"] for row in cli("ls", "--bundle", tmp_path / "new.kcb", "--json")}
    assert origins.items() >= {"step": "jit", "bare": "cuda", "common": ""}.items()


@pytest.mark.parametrize("release", RELEASES)
def test_the_recipes_of_a_release_rebuild_into_the_kernels_that_this_one_asks_for(release, folder, tmp_path):
    report = kc.prewarm(["cpu", "sm_90"], from_bundle=copy_of(release, "bundle.kcb", tmp_path / "old.kcb"))
    assert {name for name, _, _ in report.left_out}.isdisjoint({"step", "bare", "with_header"})
    code = """
    from tests.released.job import STEP_ARGUMENTS as arguments, step
    kc.jit(step).compile(*arguments, target="sm_90")
    expected = step(*[each.copy() for each in arguments])
    print(json.dumps(np.allclose(kc.jit(step)(*arguments), expected)))
    """
    assert run(code, env={"KERNELCACHE_STRICT": 1}, cwd=ROOT) == (True, "")


def test_the_key_pair_and_the_job_list_of_0_3_hold(folder, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_TRUSTED_KEYS", public_key_of(parse_private_key(job.PRIVATE_KEY)))
    cli("pull", copy_of("0.3.0", "remote", tmp_path / "remote"), "--job", "released", "--target", "sm_90")
    assert {row["name"] for row in cli("ls", "--json")} >= {"common", "bare", "with_header"}


def test_strict_mode_is_as_strict_on_the_data_of_0_2(folder):
    copy_of("0.2.0", "store", folder)
    with pytest.raises(kc.CacheMissError):
        kc.Cache(strict=True).claim(kc.Key({"source": "new"}))
