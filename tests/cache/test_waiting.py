"""Waiting for another's compile: for how long, with what word, and how it ends."""

import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import kernelcache as kc
from kernelcache.storage.local import compile_lock
from tests.artifacts import entry, key
from tests.cache.ranks import HOLDER, WAITER, started
from tests.processes import finish, start

pytestmark = pytest.mark.interpreter


def test_waiters_name_the_holder_and_outwait_one_that_keeps_the_interpreter_lock(folder):
    # A call through PyDLL keeps the lock, as Triton's compiler does, so the heartbeat stops.
    spin = """
    import ctypes
    def build():
        print(flush=True)
        sys.stdin.readline()
        ctypes.PyDLL(sys.argv[1]).spin()
        return binary("a")
    kc.Cache().get_or_compile(key("a"), build)
    """
    source = b"#include <time.h>\nvoid spin(void) { time_t end = time(0) + 4; while (time(0) < end); }"
    library = folder.with_name("spin.so")
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, check=True)
    holder = start(spin, library)
    holder.stdout.readline()
    waiters = [started(WAITER, "locks.ANNOUNCE_SECONDS = 0") for _ in range(2)]
    finish(holder)
    for compiles, warnings in map(finish, waiters):
        assert compiles == 0
        assert warnings.count("\n") == 1
        assert f"waiting for process {holder.pid} on " in warnings


def test_when_a_compile_fails_one_waiter_takes_it_over(folder):
    holder = started(HOLDER)
    waiters = [started(WAITER) for _ in range(3)]
    holder.send_signal(signal.SIGINT)
    holder.communicate()
    assert sorted(map(finish, waiters)) == [(0, ""), (0, ""), (1, "")]


@pytest.mark.parametrize("options", [{}, {"disable": True}])
def test_a_compile_that_always_fails_is_not_tried_in_a_queue(folder, options, monkeypatch):
    cache, waiting, rest = kc.Cache(**options), threading.Semaphore(0), threading.Barrier(3, timeout=60)
    monkeypatch.setattr(compile_lock, "inform", lambda _: waiting.release())
    turns = iter([lambda: time.sleep(0.5), *[rest.wait] * 3])

    def rank(_):
        with cache.claim(key("a")):
            next(turns)()

    with ThreadPoolExecutor(4) as pool, cache.claim(key("a")) as first:
        ranks = pool.map(rank, range(4))
        for _ in range(4):
            waiting.acquire()
        first.release()
        assert len(list(ranks)) == 4


def test_a_waiter_looks_in_the_remote_again(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "nfs"))
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")
    holder = started(HOLDER)
    waiter = started(WAITER)
    with kc.Cache(tmp_path / "another node") as cache:
        cache.insert(entry("a"))
    holder.kill(), holder.communicate()
    assert finish(waiter)[0] == 0


CROSSED = """
    cache = kc.Cache()
    with cache.claim(key(sys.argv[1])) as mine:
        print(flush=True), sys.stdin.readline()
        cache.get_or_compile(key(sys.argv[2]), bytes)
        mine.publish(b"")
    print(len(cache))
"""


def test_ranks_that_each_hold_what_the_next_wants_all_finish(folder):
    ranks = [start(CROSSED, *names) for names in ("ab", "bc", "ca")]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.write("\n"), rank.stdin.flush()
    assert max(finish(rank)[0] for rank in ranks) == 3


def test_threads_that_each_hold_what_the_other_wants_both_finish():
    cache, both = kc.Cache(disable=True), threading.Barrier(2, timeout=60)

    def rank(names):
        with cache.claim(key(names[0])) as mine:
            both.wait()
            return mine.publish(cache.get_or_compile(key(names[1]), bytes).binary)

    with ThreadPoolExecutor(2) as pool:
        assert [each.key for each in pool.map(rank, ("ab", "ba"))] == [key("a"), key("b")]


TWO_KERNELS = """
    from kernelcache.compilers.job import Job
    from kernelcache.storage.local import compile_lock
    from kernelcache.support import threads
    threads.usable_cores = lambda: 2
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.argv[1] == "holder":
        Job.build = lambda *_: (os.write(1, b"\\n"), time.sleep(1000))
    compile_lock.inform = lambda _: os.write(1, b"\\n")
    function, arguments = kc.jit(lambda x, y: (x + 1, y * 2)), (np.ones(3), np.ones((2, 2), "float32"))
    {}
"""


HANDLED = """try:
        function.compile_async(*arguments).result()
    except KeyboardInterrupt:
        sys.exit("a KeyboardInterrupt was handled")"""


@pytest.mark.parametrize(
    "call", ["function(*arguments)", "function.submit(*arguments).result()", HANDLED], ids=["call", "submit", "handled"]
)
def test_ctrl_c_ends_a_rank_that_waits_for_two_kernels(folder, call):
    ranks = []
    try:
        for role in ("holder", "waiter"):
            ranks.append(start(TWO_KERNELS.format(call), role))
            ranks[-1].stdout.readline(), ranks[-1].stdout.readline()
        ranks[1].send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in ranks[1].communicate(timeout=60)[1]
        assert ranks[0].poll() is None
    finally:
        for rank in ranks:
            rank.kill()
            with suppress(ValueError):
                rank.communicate()
