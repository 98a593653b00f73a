"""Remembered plans. `Backend.check` also makes sure that each would equal the plan that it stands for."""

import itertools

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.cli.commands.demo_workload import softmax
from kernelcache.jitting import kernels, remembered_plans
from kernelcache.jitting.codegen import job as jobs
from tests.backend import Backend, random

pytestmark = pytest.mark.usefixtures("unoptimized")

CPU = Backend(np.copy, np.asarray)


@pytest.fixture
def work(monkeypatch, folder):
    """Takes a function to call as a new process would, and tells which of planning and rendering it did."""
    done, make_plan, render = set(), kernels.make_plan, jobs.render
    monkeypatch.setattr(kernels, "make_plan", lambda *args: (done.add("plan"), make_plan(*args))[1])
    monkeypatch.setattr(jobs, "render", lambda *args: (done.add("render"), render(*args))[1])
    monkeypatch.setattr(remembered_plans, "_writes", itertools.count())

    def check(function, *args, **options):
        done.clear()
        kernels._jobs.clear()
        CPU.check(function, *args, cache=kc.Cache(), slack=5, **options)
        return set(done)

    return check


def layer(x, w):
    y = softmax(x[:, None, 1:][::-1, 0] @ w.T + kc.constant(np.float32([1, 2, 3])))
    x += 1
    return y.T[1:, -1], y.sum(0), x.reshape(-1)[::2], np.broadcast_to(y, (2, 4, 3))


def test_a_warm_start_neither_plans_nor_renders(work, cli):
    args = random(4, 6), random(3, 5)
    assert [work(layer, *args) for _ in range(2)] == [{"plan", "render"}, set()]
    kc.Cache().clear()
    assert work(layer, *args) == {"render"}
    assert cli("verify", "--recompile", "--json")["damaged"] == []
    assert "exp" in kc.jit(layer).compile(*args).dot()
    cli("clear", "--yes")
    assert work(layer, *args) == {"plan", "render"}


def test_all_that_changes_a_plan_changes_the_question(work, monkeypatch):
    """With one slot, each finds the answer to the one before."""
    monkeypatch.setattr(remembered_plans, "_SLOTS", 1)
    x = random(6, 6)
    for function, array, views in [
        *((lambda x: x[1:].sum(0), each, None) for each in (x, x[:5], x.astype("d"), x)),
        (lambda x: x[1:].sum(0), x, lambda x: [x.T]),
        (lambda x: x[1:].sum(0), x, None),
        (lambda x: x[:-1].sum(0), x, None),
        (lambda x: x[:-1].max(0), x, None),
        (lambda x: (x - x.T, x * 2)[0], x, None),
        (lambda x: (x - x.T, x * 2)[1], x, None),
        (lambda x: (x.T - x, x * 2)[0], x, None),
        (lambda x: (x - x.T, x * 2)[0], x, None),
    ]:
        assert "plan" in work(function, array, views=views)


def test_a_damaged_plan_is_made_again(work, folder):
    work(softmax, random(3, 4))
    (file,) = (folder / "kc-v2/plans").iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-9] + b"?" + whole[-8:]):
        file.write_bytes(damaged)
        assert "plan" in work(softmax, random(3, 4))
        assert file.read_bytes() == whole


def test_plans_keep_within_their_bounds(work, folder, monkeypatch):
    kc.jit(softmax, cache=kc.Cache(max_size="1MB")).compile(random(3, 4))
    assert not (folder / "kc-v2/plans").exists()
    monkeypatch.setattr(remembered_plans, "_MAX_WRITES", 5)
    for size in range(2, 30):
        kc.jit(softmax).compile(random(3, size))
    assert 0 < len(list((folder / "kc-v2/plans").iterdir())) < 5


def test_a_launch_names_its_line_even_after_the_code_has_moved(work):
    source = "def f(x):\n    y = np.exp(x) @ x.T\n    y = y.sum(1)\n    return y.astype('e')"
    for blank_lines, expected_work in ((0, {"plan", "render"}), (10, set())):
        scope = {"np": np}
        exec(compile("\n" * blank_lines + source, "/some/where/train.py", "exec"), scope)
        assert work(scope["f"], random(3, 4)) == expected_work
        launches = kc.jit(scope["f"]).compile(random(3, 4))._plan.launches
        assert [launch.line for launch in launches] == [f"train.py:{blank_lines + line}" for line in (2, 3)]
