"""`run --verify` plans, renders and compiles a jitted function's kernels again."""

import itertools
import json
import sys

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.jitting import kernels, remembered_plans
from tests.artifacts import entries_in, write_bundle

pytestmark = pytest.mark.usefixtures("unoptimized")

JOB = """
import numpy as np
import kernelcache as kc

@kc.jit
def lookup(x, i):
    return x[i] + 1

x, i = np.arange(3.0), np.array([2, 0])
assert lookup(x, i).tolist() == [3, 1]
lookup.compile(x, i, target="sm_90")
"""


@pytest.fixture
def run(folder, tmp_path, cli, monkeypatch):
    """Runs the job under `run`, and returns what `run` printed and the verdict of each compared entry."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(JOB)

    def run(*options, status=0):
        printed = cli("run", "--report", "r.json", *options, "--", sys.executable, "job.py", status=status)
        compared = json.loads((tmp_path / "r.json").read_text())["verify"] or {"entries": []}
        return printed, [each["verdict"] for each in compared["entries"]]

    return run


def test_an_unchanged_job_passes_and_wrong_kernels_are_named_and_not_run(run, tmp_path, monkeypatch):
    run("--record", "right.kcb")
    assert run("--verify", "--require-warm")[1] == ["same", "same"]
    other = kc.jit(lambda x, i: x[i] - 1)
    wrong = []
    for right in entries_in("right.kcb"):
        (entry,) = other.compile(np.arange(3.0), np.array([2, 0]), target=right.target).entries
        wrong.append(kc.Entry(right.key, entry.binary, name=right.name, files=right.files))
    write_bundle("wrong.kcb", wrong)
    monkeypatch.setenv("KERNELCACHE_BUNDLES", "wrong.kcb")
    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "empty"))
    printed, verdicts = run("--verify", status=1)
    assert verdicts == ["different", "different"]
    assert printed.count("differs: lookup (jit, ") == 2


def test_a_remembered_plan_is_not_used(run, monkeypatch):
    monkeypatch.setattr(remembered_plans, "_writes", itertools.count())
    # The plan that is remembered for the job's graph is that of another function.
    other = kc.jit(lambda x, i: x[i] - 1).compile(np.arange(3.0), np.array([2, 0]))
    monkeypatch.setattr(kernels, "make_plan", lambda *_: other._plan)
    kc.jit(lambda x, i: x[i] + 1).compile(np.arange(3.0), np.array([2, 0]))
    run(status=1)
    run("--verify")
    run()
