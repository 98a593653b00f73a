"""Large headers are stored once, travel with the kernels that need them, and are never needed for a hit."""

import os
import random
import shutil
import sys

import pytest

import kernelcache as kc
from kernelcache.entries.entry import Recipe, changed
from kernelcache.entries.record import encode
from kernelcache.storage.bundle import write_bundle
from tests.artifacts import record_file
from tests.cli.jobs import under_run
from tests.compilers.projects import KERNEL, build, defines, project, value_of, write  # noqa: F401

TREE_BYTES = 200_000
SOURCES = {
    "frozen": "#include <lib/all.h>\n#if __CUDA_ARCH__>800\n#include <sm_900.h>\n#else\n#include <sm_800.h>\n#endif\n",
    "computed": "#include <lib/all.h>\n#define P(x) <sm_##x.h>\n#define FOR(x) P(x)\n#include FOR(__CUDA_ARCH__)\n",
}


def write_headers():
    """The library is reached through a link, and its text does not compress much."""
    noise = random.Random(0)
    for name in "ab":
        write(f"library/{name}.h", f"#pragma once\n// {noise.randbytes(TREE_BYTES // 4).hex()}\n")
    write("library/all.h", '#include "a.h"\n#include "../library/b.h"\n')
    write("inc/sm_900.h", defines(9)), write("inc/sm_800.h", defines(8))
    os.symlink("../library", "inc/lib")


def remove_headers():
    shutil.rmtree("inc"), shutil.rmtree("library")


@pytest.fixture(params=SOURCES)
def source(request):
    write_headers()
    return SOURCES[request.param] + KERNEL


def pack_ids(entry):
    return entry.labels["(needs)"].split()


def test_kernels_share_their_headers_and_hit_without_them(source, folder, cli, counted):
    first = build(source, "-Iinc")
    write("inc/sm_900.h", defines(1))
    second = build(source, "-Iinc", "-DOTHER")
    assert pack_ids(first) == pack_ids(second)
    assert record_file(folder, second.id).stat().st_size < TREE_BYTES / 20
    assert len(cli("ls", "--json")) == 2
    assert cli("verify", "--recompile", "--json").items() >= {"damaged": [], "not_rebuilt": {}}.items()
    os.utime(pack := record_file(folder, pack_ids(first)[0]), (1e9, 1e9))
    build(source, "-Iinc", "-DOTHER", cache=kc.Cache())
    assert pack.stat().st_mtime > 1e9
    cli("rm", *pack_ids(first))
    assert build(source, "-Iinc", "-DOTHER", cache=kc.Cache(strict=True)) == second
    assert "lacks the headers of 2 kernels" in cli("export", "bare.kcb")
    with pytest.raises(kc.PrewarmError, match=r"sm_80.*record the job again"):
        kc.prewarm("sm_80,sm_90", from_bundle="bare.kcb", cache=kc.Cache("empty"))
    assert build(source, "-Iinc", "-DOTHER", cache=kc.Cache("empty", strict=True)) == second


def test_they_travel_with_a_selection_and_rebuild_for_a_target_that_reads_other_headers(source, tmp_path, cli):
    build(source, "-Iinc", name="wanted")
    remove_headers()
    cli("push", tmp_path / "remote", "--name", "wanted")
    cli("pull", tmp_path / "remote", "--name", "wanted", "--dir", tmp_path / "pulled")
    cli("export", "some.kcb", "--target", "sm_90", "--dir", tmp_path / "pulled")
    report = kc.prewarm("sm_80,sm_90", from_bundle="some.kcb", output="both.kcb", cache=kc.Cache(tmp_path / "builder"))
    assert (report.compiled, report.cached, report.warnings) == (1, 1, [])
    assert kc.prewarm("sm_80", from_bundle="both.kcb", cache=kc.Cache(tmp_path / "next")).compiled == 0
    write_headers()
    node = kc.Cache(tmp_path / "node", bundles="both.kcb", strict=True)
    assert [value_of(build(source, "-Iinc", target=each, cache=node)) for each in ("sm_80", "sm_90")] == [8, 9]


@pytest.mark.slow
@pytest.mark.parametrize("are_lost", [False, True])
def test_a_recording_of_a_hit_has_them_even_if_the_cache_has_lost_them(source, tmp_path, cli, are_lost):
    entry = build(source, "-Iinc")
    if are_lost:
        cli("rm", *pack_ids(entry))
    job = f"import kernelcache as kc; kc.compile_cuda({source!r}, options='-Iinc', target='sm_90')"
    recorded = under_run(sys.executable, "-m", "kernelcache", "run", "--record", "job.kcb", sys.executable, "-c", job)
    assert "1 hit, 0 misses" in recorded.stderr
    remove_headers()
    assert kc.prewarm("sm_80", from_bundle="job.kcb", cache=kc.Cache(tmp_path / "empty")).compiled == 1


@pytest.mark.parametrize("name", ["../escaped.h", "{tmp_path}/escaped.h"])
def test_a_recipe_writes_nothing_outside_its_own_folder(tmp_path, monkeypatch, name):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    write("v.h", defines(1))
    entry = build(f'#define NAME "v.h"\n#include NAME\n{KERNEL}')
    kind, version, data = entry.recipe
    recipe = Recipe(kind, version, {**data, "headers": {name.format(tmp_path=tmp_path): b""}})
    write_bundle("bad.kcb", [encode(changed(entry, recipe=recipe))])
    with pytest.raises(kc.PrewarmError, match="leads out of its folder"):
        kc.prewarm("sm_80", from_bundle="bad.kcb")
    assert not (tmp_path / "escaped.h").exists()
