import os
import random
import zipfile

import msgpack
import numpy as np
import pytest

import kernelcache as kc
from kernelcache.cache import tiers
from kernelcache.storage import bundle
from kernelcache.storage.bundle import Bundle
from tests.artifacts import binary, entries_in, entry, key, record_file, snapshot, write_bundle
from tests.processes import run

ENTRIES = sorted([entry("a"), entry("b", target="sm_80"), entry("c", 120_000)], key=lambda each: each.id)


@pytest.fixture
def path(folder, tmp_path):
    (tmp_path / "shipped").mkdir()
    write_bundle(tmp_path / "shipped/my kernels.kcb", ENTRIES)
    yield tmp_path / "shipped/my kernels.kcb"
    tiers.added_bundles.clear()


def rewrite(path, change, **options):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def damage(path, name):
    path.write_bytes(path.read_bytes().replace(binary(name)[:20], b"?" * 20))


def test_it_is_read_in_place_after_the_store(path, counted, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_BUNDLES", f"{os.pathsep} {path} {os.pathsep}\r")
    kc.Cache().insert(kc.Entry(key("c"), b"local"))
    before, cache = snapshot(path.parent), kc.Cache()
    assert [cache.get(key(name)).binary for name in "aac"] == [binary("a"), binary("a"), b"local"]
    assert key("b", target="sm_80") in cache
    assert len(cache) == 1
    assert snapshot(path.parent) == before
    assert [counted(f"{tier}_hits") for tier in ("bundle", "memory", "disk")] == [1, 1, 1]
    assert kc.Cache(disable=True).get(key("a")) is kc.Cache(bundles=[]).get(key("a")) is None


def test_opening_reads_only_the_index(path, monkeypatch):
    real, counts = os.pread, []
    monkeypatch.setattr(os, "pread", lambda *arguments: counts.append(arguments[1]) or real(*arguments))
    assert len(list(Bundle(path).rows())) == 3
    assert 0 < sum(counts) < 10_000


def test_export_is_byte_identical_for_the_same_entries_and_import_is_repeatable(path, cli, tmp_path):
    assert "Imported 3 entries; 0 already" in cli("import", path)
    assert "Imported 0 entries; 3 already" in cli("import", path, path)
    for each in reversed(ENTRIES):
        kc.Cache(tmp_path / "other").insert(each)
    cli("export", tmp_path / "first.kcb"), cli("export", tmp_path / "second.kcb", "--dir", tmp_path / "other")
    assert (tmp_path / "first.kcb").read_bytes() == (tmp_path / "second.kcb").read_bytes() == path.read_bytes()
    cli("export", tmp_path / "first.kcb", "--target", "8.0")
    assert [row["name"] for row in cli("ls", "--bundle", tmp_path / "first.kcb", "--json")] == ["b"]


def test_a_failed_export_leaves_the_old_file(path, cli, folder):
    cli("import", path)
    record_file(folder, ENTRIES[-1].id).write_bytes(b"?")
    before = path.read_bytes()
    assert "is damaged" in cli("export", path, status=1)
    assert "no matching entries" in cli("export", path, "--name", "absent", status=1)
    assert "not a plain file" in cli("export", path.parent, status=1)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_import_is_all_or_nothing(path, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "100kB")
    assert "over KERNELCACHE_MAX_SIZE" in cli("import", path, status=1)
    monkeypatch.delenv("KERNELCACHE_MAX_SIZE")
    damage(path, ENTRIES[-1].name)
    assert f"entry {ENTRIES[-1].id[:8]} in the bundle" in cli("import", path, status=1)
    assert len(kc.Cache()) == 0


def test_ls_show_and_verify_read_a_bundle(path, cli, folder):
    assert cli("show", key("a").id[:8], "--bundle", path, "--json")["name"] == "a"
    assert "Checked 3 entries: 0 damaged" in cli("verify", "--bundle", path)
    damage(path, "a")
    assert [row["name"] for row in cli("verify", "--bundle", path, "--json", status=1)["damaged"]] == ["a"]
    assert "never changed" in cli("verify", "--bundle", path, "--fix", status=2)
    assert not folder.exists()


def test_a_damaged_entry_is_one_warning_and_is_rebuilt_in_the_store(path):
    damage(path, "a")
    code = (
        "print(json.dumps([kc.Cache().get_or_compile(key(name), lambda: b'new').binary[:3].decode() for name in 'ac']))"
    )
    (found, warnings), again = (run(code, env={"KERNELCACHE_BUNDLES": path}) for _ in range(2))
    assert found == ["new", "<c>"]
    assert warnings.count("\n") == 1
    assert str(path) in warnings
    assert again == (found, "")


REFUSED = {
    "No such file": lambda path: path.unlink(),
    "not a zip file": lambda path: path.write_bytes(path.read_bytes()[:-500]),
    "not a plain file": lambda path: (path.unlink(), os.mkfifo(path)),
    "no kernelcache index": lambda path: rewrite(path, lambda members: members.pop("index")),
    "named '../evil'": lambda path: rewrite(path, lambda members: members.update({"../evil": b""})),
    "named '/etc/evil'": lambda path: rewrite(path, lambda members: members.update({"/etc/evil": b""})),
    "does not match its members": lambda path: rewrite(path, lambda members: members.pop(f"entries/{key('a').id}.kce")),
    "format version 3": lambda path: rewrite(
        path, lambda members: members.update(index=msgpack.packb([bundle.MAGIC, 3, {}]))
    ),
    "index is damaged": lambda path: rewrite(path, lambda members: members.update(index=members["index"][:-1] + b"?")),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_bundle_is_refused_by_name_and_a_job_goes_on(path, cli, caplog, counted, cause):
    REFUSED[cause](path)
    assert cause in cli("import", path, status=1)
    assert cause in cli("ls", "--bundle", path, status=1)
    with pytest.raises(kc.BundleError, match=cause):
        kc.add_bundle(path)
    cache = kc.Cache(bundles=path)
    assert [cache.get_or_compile(key(name), bytes).binary for name in "ab"] == [b"", b""]
    assert counted("errors") == caplog.text.count(cause) == 1
    with pytest.raises(kc.CacheMissError, match="which cannot be read"):
        kc.Cache(bundles=path, strict=True).get_or_compile(key("c"), bytes)


def test_a_member_past_the_limit_is_refused_before_it_is_unpacked(path, monkeypatch):
    rewrite(path, lambda members: members.update({"entries/": b""}), compression=zipfile.ZIP_DEFLATED)
    assert entries_in(path) == ENTRIES
    monkeypatch.setattr(bundle, "MAX_RECORD_BYTES", 100_000)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(kc.BundleError, match="over the limit"):
        Bundle(path)


def test_a_mutated_bundle_is_refused_or_gives_the_original_entries(tmp_path):
    small, chance = sorted([entry(name, 10) for name in "ab"], key=lambda each: each.id), random.Random(0)
    write_bundle(tmp_path / "b.kcb", small)
    original, refused = (tmp_path / "b.kcb").read_bytes(), 0
    for _ in range(1000):
        data = bytearray(original)
        data[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / "b.kcb").write_bytes(data)
        try:
            assert entries_in(tmp_path / "b.kcb") == small
        except kc.BundleError:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize("zipped", [False, True])
def test_a_library_ships_its_kernels_as_package_data(folder, tmp_path, cli, zipped):
    kc.jit(np.negative)(np.ones(3))
    cli("export", tmp_path / "kernels.kcb"), cli("clear", "--yes")
    with zipfile.ZipFile(tmp_path / "library.whl", "w") as wheel:
        wheel.write(tmp_path / "kernels.kcb", "library/kernels.kcb")
        lines = "import importlib.resources as r, kernelcache as kc", "kc.add_bundle(r.files(__name__) / 'kernels.kcb')"
        wheel.writestr("library/__init__.py", "\n".join(lines))
        wheel.extractall(tmp_path / "site")
    code = "import library; print(json.dumps([kc.jit(np.negative)(np.ones(3)).sum(), kc.stats().bundle_hits]))"
    env = {"PYTHONPATH": tmp_path / ("library.whl" if zipped else "site"), "CC": "no-such-cc"}
    assert run(code, env=env) == ([-3, 1], "")


def test_forked_readers_do_not_disturb_each_other(path):
    code = """
    kc.add_bundle(sys.argv[1])
    children = []
    for name, size in {"a": 1000, "c": 120_000}.items():
        if (child := os.fork()) == 0:
            os._exit(not all(kc.Cache().get(key(name)).binary == binary(name, size) for _ in range(300)))
        children.append(child)
    print(json.dumps([os.waitpid(child, 0)[1] for child in children]))
    """
    assert run(code, path) == ([0, 0], "")


def test_another_compiler_version_misses_says_so_and_can_be_accepted(path, cli, monkeypatch):
    wanted = key("a", toolchain="nvrtc 13.5.79")
    with pytest.raises(kc.CacheMissError) as caught:
        kc.Cache(bundles=path, strict=True).get_or_compile(wanted, bytes)
    nearest, difference, searched, advice = str(caught.value).splitlines()
    assert nearest.endswith(f" in {path}")
    assert difference == "  toolchain  nvrtc 13.0.88 -> nvrtc 13.5.79"
    assert searched.endswith(f", {path}")
    assert f"--from '{path}'" in advice
    assert "KERNELCACHE_TOOLCHAIN=any" in advice
    assert kc.Cache(bundles=path, strict=True, toolchain="any").get_or_compile(wanted, bytes).binary == binary("a")
    monkeypatch.setenv("KERNELCACHE_BUNDLES", str(path))
    kc.Cache().get_or_compile(wanted, bytes)
    assert difference in cli("why")


def test_any_toolchain_passes_over_a_build_that_does_not_load(folder, tmp_path, counted):
    (good,) = kc.jit(np.negative, cache=kc.Cache(disable=True)).compile(np.ones(3)).entries
    builds = [
        kc.Entry(kc.Key(good.key.parts, good.target, toolchain), data, created=created)
        for toolchain, data, created in (("older", good.binary, 1), ("newer", b"needs another libc", 2))
    ]
    write_bundle(tmp_path / "b.kcb", builds)
    cache = kc.Cache(bundles=[tmp_path / "b.kcb"], toolchain="any", strict=True)
    assert kc.jit(np.negative, cache=cache)(np.ones(3)).sum() == -3
    assert counted("bundle_hits") == 1
