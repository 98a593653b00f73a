"""Merging, comparing and checking bundles."""

import dataclasses
import importlib.metadata
import zipfile
from pathlib import Path

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.compilers.nvrtc import toolchain
from kernelcache.storage.bundle import Bundle
from kernelcache.workflows.explaining.bundle_fit import Node, fit_of
from tests.artifacts import entries_in, entry, write_bundle


@pytest.fixture(autouse=True)
def _place(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(name, target="sm_90", origin="mylib", role="kernel", toolchain="mycc 1", binary=b"binary", **parts):
    key = kc.Key({"kernel": name, "role": role} | parts, target, toolchain)
    return kc.Entry(key, binary, name=name, origin=origin, role=role)


def bundle(path, *entries):
    write_bundle(path, sorted(entries, key=lambda each: each.id))


def names_in(path):
    return sorted(each.name for each in entries_in(path))


def test_export_merges_bundles_and_the_latest_tuning_result_wins(cli):
    shared, old = made("shared"), made("tuned", "", role="tuning", binary=b"old")
    new = dataclasses.replace(old, binary=b"new", created=old.created + 1)
    bundle("a.kcb", made("a", "sm_80"), shared, old), bundle("b.kcb", made("b"), shared, new)
    kc.Cache().insert(entry("only in the store"))
    assert "4 entries" in cli("export", "ab.kcb", "--bundle", "a.kcb", "--bundle", "b.kcb")
    assert names_in("ab.kcb") == ["a", "b", "shared", "tuned"]
    assert new in entries_in("ab.kcb")
    cli("export", "b.kcb", "--bundle", "b.kcb", "--bundle", "a.kcb")
    assert Path("b.kcb").read_bytes() == Path("ab.kcb").read_bytes()
    cli("export", "some.kcb", "--bundle", "ab.kcb", "--name", "a")
    assert names_in("some.kcb") == ["a"]


def test_a_merge_keeps_signatures_and_signs_nothing_that_was_unsigned(cli, monkeypatch):
    kc.Cache().insert(made("signed"))
    bundle("unsigned.kcb", made("unsigned"))
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", "k" * 32)
    cli("export", "signed.kcb")
    assert "refused" in cli("export", "both.kcb", "--bundle", "signed.kcb", "--bundle", "unsigned.kcb", status=1)
    assert not Path("both.kcb").exists()
    with monkeypatch.context() as without_the_key:
        without_the_key.delenv("KERNELCACHE_SIGNING_KEY")
        cli("export", "copy.kcb", "--bundle", "signed.kcb")
    assert "0 damaged" in cli("verify", "--bundle", "copy.kcb")


def test_every_bundle_that_is_named_is_read(cli):
    bundle("good.kcb", made("a"), made("b")), bundle("other.kcb", made("c"))
    with zipfile.ZipFile("good.kcb") as good, zipfile.ZipFile("bad.kcb", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, good.read(name)[: -1 if made("a").id in name else None])
    for first, second in (("bad.kcb", "good.kcb"), ("good.kcb", "bad.kcb")):
        (damaged,) = cli("verify", "--bundle", first, "--bundle", second, "--json", status=1)["damaged"]
        assert (damaged["name"], Path(damaged["bundle"]).name) == ("a", "bad.kcb")
    assert len(cli("ls", "--bundle", "good.kcb", "--bundle", "other.kcb", "--json")) == 3
    assert cli("show", "a", "--bundle", "good.kcb", "--bundle", "other.kcb", "--json")["id"] == made("a").id


def test_a_target_keeps_what_its_kernels_need(cli):
    kept = [
        made("gemm"),
        made("gemm", "", role="tuning"),
        made("probe", "", role="memo"),
        made("graph", "", "inductor"),
    ]
    others = [made("old", "sm_80"), made("old", "", role="tuning"), made("unrelated", "", "otherlib")]
    for each in kept + others:
        kc.Cache().insert(each)
    cli("export", "out.kcb", "--target", "H100")
    assert {each.id for each in entries_in("out.kcb")} == {each.id for each in kept}
    cli("export", "out.kcb", "--target", "H100", "--origin", "mylib")
    assert "graph" not in names_in("out.kcb")
    assert "no matching entries" in cli("export", "out.kcb", "--target", "T4", status=1)


def test_diff_says_what_was_added_removed_and_changed_and_why(cli):
    same, tuned = made("same"), made("tuned", "", role="tuning")
    variants = [(target, tile) for target in ("sm_80", "sm_90") for tile in ("64", "128")]

    def gemms(toolchain):
        return [made("gemm", target, toolchain=toolchain, tile=tile) for target, tile in variants]

    bundle("a.kcb", same, tuned, made("gone", what="1"), made("norm", dtype="float32"), *gemms("mycc 1"))
    later = [same, made("same", "sm_100"), made("fresh", other="2"), made("norm", dtype="float16"), *gemms("mycc 2")]
    bundle("b.kcb", *later, dataclasses.replace(tuned, binary=b"other", created=tuned.created + 1))
    found = cli("diff", "a.kcb", "b.kcb", "--json")
    assert [(each["name"], each["reason"]) for each in found["added"]] == [
        ("fresh", "it is new"),
        ("same", "target sm_90 -> sm_100"),
    ]
    assert [each["name"] for each in found["removed"]] == ["gone"]
    assert [(each["name"], each["reason"]) for each in found["changed"]] == [
        *[("gemm", "toolchain mycc 1 -> mycc 2")] * 4,
        ("norm", "dtype float32 -> float16"),
        ("tuned", "another tuning result"),
    ]
    assert cli("diff", "a.kcb", "b.kcb").splitlines()[-1] == "2 added, 1 removed, 6 changed, 1 unchanged."
    assert cli("diff", "a.kcb", "a.kcb") == "0 added, 0 removed, 0 changed, 8 unchanged.\n"
    assert "absent.kcb cannot be used" in cli("diff", "a.kcb", "absent.kcb", status=1)


def test_a_folder_of_bundles_is_read(monkeypatch):
    Path("kernels").mkdir()
    bundle("kernels/a.kcb", made("a")), bundle("kernels/B.KCB", made("b"))
    Path("kernels/._a.kcb").write_text("left by macOS"), Path("kernels/README").write_text("")
    monkeypatch.setenv("KERNELCACHE_BUNDLES", "kernels")
    before = kc.stats().errors
    assert [kc.Cache().get(made(name).key) for name in "ab"] == [made("a"), made("b")]
    assert kc.stats().errors == before


def test_doctor_checks_each_bundle_against_this_node(cli, tmp_path, monkeypatch):
    # It stands for the GPU.
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 8.6\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    ours, triton = toolchain.find(None).identity, importlib.metadata.version("triton")
    bundle(
        "some.kcb",
        made("traced", "sm_80", "jit", toolchain=ours),
        made("written", "sm_80", "cuda", toolchain=ours),
        made("older", "sm_86", "cuda", toolchain="nvrtc 11.1.1"),
        made("fits", "sm_86", "triton", toolchain=f"triton {triton}"),
        made("stale", "sm_86", "triton", toolchain="triton 2.0.0"),
        made("jit_f", "sm_86", "jax", toolchain="jaxlib 0.1.0"),
    )
    bundle("none.kcb", made("far", "sm_90"))
    monkeypatch.setenv("KERNELCACHE_BUNDLES", str(tmp_path))
    lines = [line.strip() for line in cli("doctor", with_adapters=True).splitlines()]
    assert f"{tmp_path}/some.kcb: 2 of 6 kernels can hit here" in lines
    assert "1 built for sm_80, and this node has sm_86" in lines
    assert f"1 built with nvrtc 11.1.1, and this node has {ours.split()[1]}" in lines
    assert f"1 built with triton 2.0.0, and this node has {triton}" in lines
    assert any(line.startswith("1 built with jaxlib 0.1.0, and this node has") for line in lines)
    assert lines[-1] == f"no kernel of {tmp_path}/none.kcb can hit on this node."


@pytest.mark.parametrize("device", ["sm_86", "sm_89"])
def test_only_a_traced_kernel_for_sm_80_serves_a_later_gpu(simulator, device):
    kc.jit(np.negative).compile(kc.Spec(4, "float32"), target="sm_80")
    kc.compile_cuda("__global__ void k() {}", target="sm_80")
    simulator.architectures[0] = device.removeprefix("sm_")
    node = kc.Cache(strict=True)
    result = kc.jit(np.negative, cache=node)(simulator.to_device(np.ones(4, "float32")))
    assert simulator.to_host(result).tolist() == [-1] * 4
    with pytest.raises(kc.CacheMissError, match=f"sm_80 -> {device}"):
        kc.compile_cuda("__global__ void k() {}", cache=node)
    with pytest.raises(kc.CacheMissError):
        kc.jit(np.negative, cache=node).compile(kc.Spec(4, "float32"), target=device)


def test_a_merge_takes_a_folder_and_a_glob_destroys_nothing(cli):
    Path("parts").mkdir()
    assert "has no .kcb file" in cli("export", "all.kcb", "--bundle", "parts", status=1)
    bundle("parts/a.kcb", made("a")), bundle("parts/b.kcb", made("b"))
    assert "would be replaced" in cli("export", "--bundle", "parts/a.kcb", "parts/b.kcb", status=2)
    cli("export", "all.kcb", "--bundle", "parts")
    assert names_in("all.kcb") == ["a", "b"]


def test_a_node_with_no_gpu_can_use_nvccs_objects():
    bundle("a.kcb", made("a.cu", origin="cc"), made("b", origin="triton"))
    assert fit_of(Bundle("a.kcb"), Node([], {}, takes_any_toolchain=False)).usable == 1
