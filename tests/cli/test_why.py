"""Which entry `why` compares a miss with, and what it then names."""

import dataclasses
import random
import re
import runpy
import sys

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.storage import bundle, bundle_table
from kernelcache.storage.local import store
from kernelcache.workflows.explaining import latest_misses
from tests.artifacts import entry, key, noise, write_bundle
from tests.processes import ROOT

TARGETS = ("sm_80", "sm_86", "sm_90")
INPUTS = {"dtype": "float32", "options": "-O3\n-DN=4", "layout": "rows", "source": "v1", "toolchain": "mycc 1"}


def changed_parts(explanation):
    return {difference["part"] for difference in explanation["differences"]}


@pytest.mark.parametrize("changed", INPUTS)
def test_the_one_input_that_changed_is_named_for_every_kernel_and_target(folder, cli, changed):
    chance = random.Random(changed)
    names = [f"k{number}" for number in range(chance.randint(2, 4))]
    tiles = {name: chance.sample(["32", "64", "128"], chance.randint(1, 3)) for name in names}
    builds = [(name, tile, target) for name in names for tile in tiles[name] for target in TARGETS]

    def run_job(toolchain, **parts):
        for name, tile, target in chance.sample(builds, len(builds)):
            its_key = kc.Key(parts | {"function": name, "tile": tile}, target, toolchain)
            kc.Cache().insert(kc.Entry(its_key, b"", name=name))

    run_job(**INPUTS), run_job(**INPUTS | {changed: INPUTS[changed] + "0"})
    explanations = cli("why", "-n", len(builds), "--json")
    assert [changed_parts(each) for each in explanations] == [{changed}] * len(builds)
    assert [each["nearest"]["target"] for each in explanations] == [each["target"] for each in explanations]


@pytest.mark.parametrize(("later", "named"), [(("float16", np.tanh), "float16"), (("float32", np.exp), "exp")])
def test_so_it_is_for_a_traced_function_of_several_kernels(folder, cli, later, named):
    def run_job(dtype, activation):
        def step(x, w):
            h = activation(x) @ w
            return activation(h - h.max(-1, keepdims=True)) @ w, activation(w).sum(0)

        for target in chance.sample(["sm_80", "sm_90"], 2):
            kc.jit(step).compile(kc.Spec((8, 8), dtype), kc.Spec((8, 8), dtype), target=target)

    chance = random.Random(named)
    run_job("float32", np.tanh)
    count = len(kc.Cache())
    run_job(*later)
    explanations = cli("why", "-n", count, "--json")
    assert len(kc.Cache()) == 2 * count >= 8
    for each in explanations:
        assert each["nearest"]["target"] == each["target"]
        assert named in each["reason"]


@pytest.mark.slow
def test_the_example_in_another_dtype_is_told_of_the_dtype_on_every_kernel(folder, cli, tmp_path, monkeypatch):
    source = (ROOT / "examples/train_mlp.py").read_text()
    monkeypatch.setattr(sys, "argv", ["train.py", "--compile-only", "sm_90"])
    for dtype in ("float32", "float64"):
        (tmp_path / "train.py").write_text(source.replace("float32", dtype))
        runpy.run_path(str(tmp_path / "train.py"), run_name="__main__")
    explanations = cli("why", "-n", 7, "--json")
    assert len({each["nearest"]["id"] for each in explanations}) == 7
    for each in explanations:
        assert re.match(r"array \d.* float32\[.*\] -> float64\[", each["reason"])
        assert "loops" not in changed_parts(each)


@pytest.mark.parametrize("start", ["", '#define NAME "v.h"\n#include NAME\n'])
def test_an_edit_to_cuda_source_shows_the_changed_lines(folder, cli, tmp_path, start):
    (tmp_path / "v.h").write_text("")

    def build(value, **options):
        source = f"{start}__global__ void k(int* p) {{\n  *p = {value};\n}}\n"
        kc.compile_cuda(source, options=[f"-I{tmp_path}"], target="sm_90", **options)

    build(1)
    with pytest.raises(kc.CacheMissError, match=r"\*p = 1; -> +\*p = 2;"):
        build(2, cache=kc.Cache(strict=True))
    build(3)
    assert cli("why", "k", "--json")[0]["differences"] == [{"part": "source", "old": "  *p = 1;", "new": "  *p = 3;"}]


def test_a_strict_miss_is_explained_afterwards(folder, cli):
    write_bundle(path := folder.parent / "ci.kcb", [entry("softmax")])
    wanted = key("softmax", toolchain="nvrtc 13.5.79")
    with pytest.raises(kc.CacheMissError):
        kc.Cache(bundles=path, strict=True).claim(wanted, name="softmax")
    for arguments in ([], ["softmax"], [wanted.id[:8]]):
        assert "nvrtc 13.0.88 -> nvrtc 13.5.79" in cli("why", *arguments)
    kc.Cache().insert(kc.Entry(wanted, b"", name="softmax"))
    assert len(cli("why", "--json")) == 1


def test_a_miss_after_an_eviction_or_a_removal_says_so(folder, cli):
    def put(name):
        kc.Cache(max_size=25_000).insert(kc.Entry(key(name), noise(10_000), name=name))

    for name in "abca":
        put(name)
    assert "It was evicted from the store" in cli("why", "a")
    assert "KERNELCACHE_MAX_SIZE" in cli("why", "a")
    cli("rm", key("a").id)
    put("a")
    assert "It was removed" in cli("why", "a")


def test_a_large_store_is_not_listed(folder, cli, monkeypatch):
    monkeypatch.setattr(latest_misses, "_LISTED_WHOLE", 10)
    monkeypatch.setattr(store, "_ANY_NEARBY", 5)
    cache = kc.Cache()
    for each in (
        entry("gemm"),
        *map(entry, range(100)),
        entry("gemm", toolchain="newer"),
        *map(entry, range(100, 200)),
    ):
        cache.insert(each)
    decoded, decode = [], store.decode_index
    monkeypatch.setattr(store, "decode_index", lambda *row: decoded.append(row) or decode(*row))
    assert changed_parts(cli("why", "gemm", "--json")[0]) == {"toolchain"}
    assert cli("why", "-n", 1, "--json")[0]["name"] == "199"
    assert cli("why", key(50).id[:8], "--json")[0]["name"] == "50"
    assert len(decoded) < 80
    assert cli("why", "GEM*", "--json")[0]["toolchain"] == "newer"


def test_a_large_bundle_is_opened_and_searched_by_its_table(folder, monkeypatch):
    entries = sorted((entry(number, size=10) for number in range(bundle_table.MIN_ENTRIES)), key=lambda each: each.id)
    write_bundle(path := folder.parent / "large.kcb", entries)
    decoded, decode = [], bundle.decode_index
    monkeypatch.setattr(bundle, "decode_index", lambda *row: decoded.append(row) or decode(*row))
    monkeypatch.setattr(bundle.Bundle, "_read_index", None)
    cache = kc.Cache(bundles=path, strict=True)
    assert cache.get(key(7)) == dataclasses.replace(entry(7, size=10))
    with pytest.raises(kc.CacheMissError, match="sm_90 -> sm_80"):
        cache.claim(key(7, "sm_80"), name="7")
    assert len(decoded) < 20
    assert bundle.Bundle(path).ids() == [each.id for each in entries]


def test_a_functions_name_finds_the_latest_of_each_of_its_graphs(folder, cli):
    cache = kc.Cache()
    for number, kind in enumerate(("autograd", "forward", "autograd", "forward", "backward")):
        with cache.claim(key(number), name=f"f ({kind})") as claim:
            claim.publish(b"")
    assert [each["id"] for each in cli("why", "f", "--json")] == [key(number).id for number in (4, 3, 2)]
    assert len(cli("why", "f (forward)", "--json")) == len(cli("why", "f", "-n", 1, "--json")) == 1
