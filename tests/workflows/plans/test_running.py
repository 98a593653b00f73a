"""Building and checking a plan on this machine."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kernelcache.settings.address import parse_address
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import open_remote
from kernelcache.workflows.run.supervising import processes
from tests.processes import TIMEOUT, wait_until
from tests.workflows.plans.plans import is_running, job, states, write_plan

pytestmark = pytest.mark.slow
JIT = """
import numpy as np, kernelcache as kc

@kc.jit
def double(x):
    return x + x

double(np.ones(3, "float32"))
"""


@pytest.fixture(autouse=True)
def builds(folder, tmp_path, monkeypatch):
    """Returns a function that lists what the jobs have compiled since its last call."""
    monkeypatch.setenv("BUILDS", str(path := tmp_path / "builds"))
    monkeypatch.chdir(tmp_path)
    path.touch()

    def since():
        lines = sorted(path.read_text().splitlines())
        path.write_text("")
        return lines

    return since


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_plan_carries_on_past_failures_skips_what_is_warm_and_lists_each_jobs_entries(cli, tmp_path, builds):
    # It is relative, and found from another folder than the plan's.
    Path("kernelcache.toml").write_text('remote = "remote"')
    broken = job("broken", "print('no data set'); sys.exit(3)", targets=["A100"])
    missing = {"name": "missing", "command": ["no-such-program"], "targets": ["H100"]}
    plan = write_plan(
        tmp_path / "pr\udcf6ject", broken, missing, job("train", "sys.stdin.read()"), targets=["A100", "H100"]
    )
    said = cli("prewarm", "--plan", plan, status=1)
    lines = [" ".join(line.split()) for line in said.splitlines()]
    table = lines.index("JOB A100 H100")
    assert lines[table + 1 : table + 4] == ["broken failed -", "missing - failed", "train built 1 built 1"]
    for words in ("[4/4]", "| no data set", "exited with 3", "missing for H100: no-such-program cannot be run"):
        assert words in said
    assert builds() == ["broken sm_80", "train sm_80", "train sm_90"]
    lists = job_lists.read_lists(open_remote(parse_address(tmp_path / "remote"), 30), "train")
    assert sorted((each.machine, len(each.uses)) for each in lists) == [("sm_80", 1), ("sm_90", 1)]

    write_plan(plan.parent, job("train"), targets=["H100", "L4"])
    assert states(cli("prewarm", "--plan", plan, "--json")) == {("train", "H100"): "warm", ("train", "L4"): "built"}
    assert builds() == ["train sm_89"]


def test_a_check_judges_as_a_fresh_node_and_builds_and_writes_nothing(cli, tmp_path, monkeypatch, builds):
    plan = write_plan(tmp_path, job("warm"))
    # This machine's store has it, and the remote does not.
    subprocess.run([sys.executable, "job.py"], env=os.environ | {"KERNEL": "only here"}, check=True)
    monkeypatch.setenv("KERNELCACHE_REMOTE", "remote")
    cli("prewarm", "--plan", plan)
    builds()
    before, warm = files_in(tmp_path / "remote"), {"KERNEL": "warm"}
    own_folder = "assert not os.listdir(os.environ['TRITON_CACHE_DIR'])"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    jobs = [
        job("warm", own_folder),
        job("only here"),
        job("upgraded", env=warm | {"LIBRARY": "mylib 2.0"}),
        job("elsewhere", env=warm, targets=["A100"]),
        job("own store", env={"KERNEL": "only here", "STORE": os.environ["KERNELCACHE_DIR"]}),
        job("bypasses", "kc.Cache().bypass('it reads the clock')", env=warm),
        job("fails", "sys.exit(4)", env=warm),
        {"name": "endless", "command": ["sleep", "600"], "time_limit": 0.1},
        {"name": "idle", "command": ["true"]},
    ]
    cells = cli("prewarm", "--plan", write_plan(tmp_path, *jobs), "--check", "--json", status=1)["cells"]
    expected = [
        ("warm", ""),
        ("cold", "only here misses"),
        ("cold", "mylib 1.0 -> mylib 2.0"),
        ("cold", "warm misses"),
        ("cold", "a folder that the command names"),
        ("cold", "it reads the clock"),
        ("failed", "exited with 4"),
        ("failed", "cut short"),
        ("failed", "asked the cache for nothing"),
    ]
    for cell, (state, words) in zip(cells, expected, strict=True):
        assert (cell["state"], words in cell["cause"]) == (state, True), cell
    assert builds() == []
    assert files_in(tmp_path / "remote") == before


def test_shards_fill_one_bundle_and_a_check_of_it_looks_at_nothing_else(cli, tmp_path, monkeypatch, builds):
    plan = write_plan(tmp_path, job("train"), targets=["A100", "H100"])
    options = "prewarm", "--plan", plan, "-o", "all.kcb", "--json"
    assert states(cli(*options, "--shard", " 1 / 3")) == {("train", "A100"): "built"}
    assert states(cli(*options, "--shard", "3/3")) == {}
    cli("prewarm", "--plan", plan, "-o", "none.kcb", "--shard", "3/3")
    cli("export", "merged.kcb", "--bundle", "none.kcb", "--bundle", "all.kcb")
    assert len(cli("ls", "--bundle", "merged.kcb", "--json")) == 1
    with monkeypatch.context() as patch:
        patch.setenv("KERNELCACHE_REMOTE", "remote")
        cli("prewarm", "--plan", plan, "--shard", "2/3")
        assert [*states(cli(*options, "--check", status=1)).values()] == ["warm", "cold"]
    assert states(cli(*options, "--shard", "2/3")) == {("train", "H100"): "built"}
    assert sorted(row["target"] for row in cli("ls", "--bundle", "all.kcb", "--json")) == ["sm_80", "sm_90"]

    builds()
    cli("import", "all.kcb")
    cli("revoke", "--target", "A100", "--reason", "it gives NaN")
    cold, _ = cli(*options, "--check", status=1)["cells"]
    assert "it gives NaN" in cold["cause"]
    assert [*states(cli(*options)).values()] == ["built", "warm"]
    assert builds() == ["train sm_80"]
    cli(*options, "--check", "--shard", "1/2")


def test_a_check_looks_up_the_gpus_build_of_a_kernel_that_the_command_ran_on_the_cpu(cli, tmp_path):
    (tmp_path / "jit.py").write_text(JIT)
    jit = {"name": "jit", "command": [sys.executable, "jit.py"]}
    options = "prewarm", "--plan", write_plan(tmp_path, jit), "-o", "all.kcb", "--json"
    assert [each["compiled"] for each in cli(*options)["cells"]] == [2]
    write_plan(tmp_path, jit, targets=["H100", "T4"])
    assert states(cli(*options, "--check", status=1)) == {("jit", "H100"): "warm", ("jit", "T4"): "cold"}


def test_hits_for_another_target_are_not_warm(cli, tmp_path):
    plan = write_plan(tmp_path, job("train"))
    options = "prewarm", "--plan", plan, "-o", "all.kcb", "--json"
    cli(*options)
    write_plan(tmp_path, job("train"), targets=["A100"])
    # As JAX does where it finds no GPU, the job takes no notice of its target.
    script = tmp_path / "job.py"
    script.write_text(script.read_text().replace("KERNELCACHE_TARGET", "UNSET"))
    cause = cli(*options, "--check", status=1)["cells"][0]["cause"]
    assert "sm_90" in cause
    assert "KERNELCACHE_TARGET" in cause
    assert cli(*options, status=1)["cells"][0]["cause"] == cause


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_cells_run_side_by_side_and_no_process_outlives_the_driver(tmp_path, number):
    plan = write_plan(tmp_path, job("train", "hang()"), targets=["A100", "H100"])
    (scratch := tmp_path / "tmp").mkdir()
    words = [sys.executable, "-m", "kernelcache", "prewarm", "--plan", plan, "-j", "2", "-o", "all.kcb"]
    with subprocess.Popen(
        words,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        try:
            notes = [tmp_path / f"builds.{target}" for target in ("sm_80", "sm_90")]
            wait_until(lambda: all(map(Path.exists, notes)))
            if number == signal.SIGKILL:
                # As a Ray worker does before it ends. The driver must not get to clean up after them.
                driver.send_signal(signal.SIGSTOP)
                for child in processes.children_of(driver.pid):
                    os.kill(child, signal.SIGKILL)
            driver.send_signal(number)
            assert "Traceback" not in driver.communicate(timeout=TIMEOUT)[1]
        finally:
            driver.kill()
    assert driver.returncode in ((-number, 1, 130) if number == signal.SIGINT else (-number,))
    wait_until(lambda: not any(is_running(pid) for note in notes for pid in note.read_text().split()))
    assert number == signal.SIGKILL or list(scratch.iterdir()) == []


def test_cells_that_write_one_object_file_each_store_their_own(cli, tmp_path, monkeypatch):
    (tmp_path / "k.c").write_text("const char *target = TARGET;")
    # Each compile leaves its object lying for a while, in which the other cell would overwrite it.
    (compiler := tmp_path / "gcc").write_text('#!/bin/sh\ngcc "$@" && case "$*" in *-MF*) sleep 1;; esac\n')
    compiler.chmod(0o755)
    line = f'{sys.executable} -m kernelcache.integrations.launcher ./gcc -DTARGET=\\"for_$KERNELCACHE_TARGET\\" -c k.c'
    plan = write_plan(tmp_path, {"name": "cc", "command": ["sh", "-c", f"{line} -o k.o"]}, targets=["A100", "H100"])
    monkeypatch.setenv("KERNELCACHE_REMOTE", "remote")
    cli("prewarm", "--plan", plan, "-j", "2")
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    for target in ("sm_80", "sm_90"):
        subprocess.run(["sh", "-c", f"KERNELCACHE_TARGET={target}; {line} -o k.o"], check=True)
        assert f"for_{target}".encode() in (tmp_path / "k.o").read_bytes()
    assert not list(tmp_path.glob(".*.kclock"))
