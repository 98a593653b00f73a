"""Autotuned launches. A rank could wait for another in the benchmarks of WAITING, and not in those of LOCAL."""

import functools
import threading
import types

import triton
import triton.language as tl
from triton.language.extra import libdevice

X = triton.MockTensor(tl.int32)
CONFIGS = [triton.Config({}, num_warps=count) for count in (1, 2)]
# It stands for any way to meet, such as MPI or a socket.
barrier = threading.Barrier(1)
settings = types.SimpleNamespace(rows=4, meet=barrier.wait)
swap = tl.atomic_xchg


@triton.jit
def plain(x):
    tl.store(x, 1)


@triton.jit
def accumulates(x):
    at = 0
    while at < 8:
        tl.atomic_add(x + at, libdevice.abs(tl.load(x)).to(tl.int32) + tl.sum(tl.arange(0, 2)))
        at += 2


@triton.jit
def spins(x):
    while tl.load(x) == 0:
        pass


@triton.jit
def spins_by_its_step(x):
    at = 0
    while at < 1:
        seen = tl.load(x)
        at += seen


@triton.jit
def calls_a_spin(x):
    spins(x)


@triton.jit
def calls(x, F: tl.constexpr):
    F(x)


@triton.jit
def has_assembly(x):
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.int32, False, 1)


@triton.jit
def signals(x):
    tl.atomic_add(x, 1, scope="sys")


@triton.jit
def swaps_by_a_method(x):
    x.atomic_cas(0, 1)


@triton.jit
def swaps_by_an_alias(x):
    swap(x, 1)


@tl.core.extern
def peer_wait(x, _semantic=None):
    return x


@triton.jit
def calls_a_library(x):
    peer_wait(x)


def meet(*_, **__):
    barrier.wait()
    return (1,)


def poll(arguments):
    while not arguments:
        pass
    return 1


def rows(meta):
    return (triton.cdiv(settings.rows, max(1, len(meta))) if X.dtype else 1,)


def tuned(kernel=plain, *arguments, grid=(1,), **options):
    return lambda: triton.autotune(CONFIGS, [], **options)(kernel)[grid](X, *arguments)


def with_launch_hook():
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.launch_enter_hook = meet
        tuned()()


LOCAL = {
    "plain": tuned(),
    "counted loop": tuned(accumulates),
    "function as an argument": tuned(calls, plain),
    "grid": tuned(grid=rows),
    "heuristic": tuned(triton.heuristics({"maxnreg": lambda given: sum(32 for each in given if each)})(plain)),
}
KERNELS = spins, spins_by_its_step, calls_a_spin, has_assembly, signals, swaps_by_a_method, swaps_by_an_alias
WAITING = {
    **{kernel.__name__: tuned(kernel) for kernel in (*KERNELS, calls_a_library)},
    "spin as an argument": tuned(calls, spins),
    "asked for": tuned(spins, cache_results=True),
    "grid that meets": tuned(grid=meet),
    "grid that meets through an object": tuned(grid=lambda _: (settings.meet() + 1,)),
    "heuristic that polls": tuned(triton.heuristics({"num_ctas": poll})(plain)),
    "hook": tuned(pre_hook=functools.partial(meet, 1)),
    "hook that imports": tuned(post_hook=lambda *_, **__: __import__("time").sleep(0)),
    "launch hook": with_launch_hook,
}
