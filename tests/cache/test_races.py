"""Many processes and threads at once, some of them killed, stopped or forked."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelcache as kc
from tests.artifacts import binary, entry, key, record_files, store_of
from tests.cache.ranks import HOLDER, WAITER, started
from tests.processes import finish, race, run, start, wait_until

pytestmark = pytest.mark.interpreter


def test_16_processes_compile_one_cold_kernel_once(folder, cli):
    code = """
    assert kc.jit(lambda x: x * 2 + 1)(np.arange(3.0)).tolist() == [1, 3, 5]
    kc.jit(np.exp).compile(np.ones(3), target="sm_90")
    print(kc.stats().compiles)
    """
    results = race([code] * 16)
    assert sum(compiles for compiles, _ in results) == 2
    assert not [line for _, warnings in results for line in warnings.splitlines() if "waiting for" not in line]
    assert cli("stats", "--json").items() >= {"compiles": 2, "misses": 2, "disk_hits": 30, "entries": 2}.items()


@pytest.mark.parametrize("options", [{}, {"disable": True}])
def test_16_threads_compile_one_cold_kernel_once(folder, options):
    cache, ready, builds = kc.Cache(**options), threading.Barrier(16), []

    def want(_):
        ready.wait()
        return cache.get_or_compile(key("a"), lambda: builds.append(time.sleep(0.1)) or b"1")

    with ThreadPoolExecutor(16) as pool:
        assert len(set(map(id, pool.map(want, range(16))))) == len(builds) == 1


def test_different_kernels_compile_side_by_side(folder):
    holder, both = started(HOLDER), threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        built = pool.map(lambda name: kc.Cache().get_or_compile(key(name), lambda: bytes([both.wait()])), "bc")
        assert {each.binary for each in built} == {b"\0", b"\1"}
    assert holder.poll() is None
    assert finish(holder)[1] == ""


@pytest.mark.parametrize("before", ["pass", "os.fork() or (os.close(1), os.close(2), sys.stdin.read(), os._exit(0))"])
def test_a_waiter_takes_over_from_a_killed_compile_even_if_its_child_lives(folder, before):
    holder = started(HOLDER, before)
    waiter = started(WAITER, "lock_file.SILENCE_SECONDS = 1e6")
    holder.kill()
    compiles, warnings = finish(waiter)
    holder.communicate()
    assert compiles == 1
    assert f"process {holder.pid} on " in warnings
    assert "ended before it finished" in warnings


def test_one_waiter_takes_over_from_a_stopped_compile(folder):
    holder = started(HOLDER)
    waiters = [started(WAITER) for _ in range(3)]
    holder.send_signal(signal.SIGSTOP)
    try:
        results = [finish(waiter) for waiter in waiters]
    finally:
        holder.send_signal(signal.SIGCONT)
    assert sum(compiles for compiles, _ in results) == 1
    assert f"process {holder.pid} on " in "".join(warnings for _, warnings in results if "no sign of life" in warnings)
    assert finish(holder)[1] == ""
    assert len(kc.Cache()) == 1
    assert not list(folder.glob("kc-v2/locks/*"))


def test_a_long_compile_is_waited_for_but_not_forever(folder):
    holder = started(HOLDER)
    compiles, warnings = finish(
        started(WAITER, "lock_file.SILENCE_SECONDS = 3; os.environ['KERNELCACHE_MAX_WAIT'] = '4s'")
    )
    finish(holder)
    assert compiles == 1
    assert "has not finished in 4 s" in warnings


def test_a_thread_does_not_wait_forever_either():
    cache = kc.Cache(disable=True, max_wait=0.05)
    with ThreadPoolExecutor(1) as pool:
        built = cache.get_or_compile(key("a"), lambda: pool.submit(cache.get_or_compile, key("a"), bytes).result())
    assert built.binary == b""


def test_a_thread_never_waits_for_itself(folder):
    code = """
    time.sleep = threading.Event.wait = None
    threading.Thread.start = lambda _: None
    outer = kc.Cache()
    inner = lambda: kc.Cache().get_or_compile(key("a"), lambda: outer.get_or_compile(key("a"), bytes))
    print(len(outer.get_or_compile(key("a"), inner).binary))
    """
    assert run(code) == (0, "")


def test_when_the_holder_stores_nothing_the_waiters_compile_side_by_side(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "100")
    meet = f"""
    def binary(name):
        open(f"{tmp_path}/building-{{os.getpid()}}", "w").close()
        while sum(each.startswith("building") for each in os.listdir("{tmp_path}")) < 3:
            time.sleep(0.01)
        return bytes(200)
    """
    holder = started(HOLDER)
    waiters = [started(WAITER, meet.strip()) for _ in range(3)]
    finish(holder)
    assert [finish(waiter)[0] for waiter in waiters] == [1, 1, 1]


def test_ctrl_c_in_a_write_leaves_no_lock_and_loses_nothing(folder):
    code = """
    from kernelcache.storage.local.writer import Writer
    kc.Cache().insert(entry("before"))
    def interrupted(database):
        database._con.execute("BEGIN IMMEDIATE")
        raise KeyboardInterrupt
    real, Writer.transact = Writer.transact, interrupted
    try:
        kc.Cache().insert(entry("lost"))
    except KeyboardInterrupt:
        Writer.transact = real
    print(flush=True), sys.stdin.readline()
    kc.Cache().insert(entry("after"))
    """
    survivor = start(code)
    survivor.stdout.readline()
    assert run("kc.Cache().insert(entry('other'))")[1] == finish(survivor)[1] == ""
    assert len(kc.Cache()) == 3


def test_a_signal_handler_can_use_the_cache_while_it_is_in_use(folder):
    code = """
    from kernelcache.storage.local import eviction
    got, real = [], eviction.evict
    signal.signal(signal.SIGUSR1, lambda *_: got.append(kc.Cache().get_or_compile(key("b"), lambda: b"b").binary))
    eviction.evict = lambda *args, **options: signal.raise_signal(signal.SIGUSR1) or real(*args, **options)
    kc.Cache().insert(entry("a"))
    print(json.dumps(got == [b"b"]))
    """
    assert run(code)[0]
    assert key("a") in kc.Cache()


def test_lookups_go_on_while_a_fork_waits_for_nvrtc(folder):
    code = """
    from kernelcache.support import forks
    kc.Cache().insert(entry("a"))
    with forks.no_fork_for_long():
        forking = threading.Thread(target=lambda: os.fork() or os._exit(0))
        forking.start()
        while forks.no_fork_for_long._forking.acquire(blocking=False):
            forks.no_fork_for_long._forking.release()
            time.sleep(0.01)
        print(len(kc.Cache().get(key("a")).binary), flush=True)
    forking.join()
    """
    assert run(code)[0] == 1000


def test_64_processes_open_a_store_that_does_not_exist_yet(folder, cli):
    code = """
    import multiprocessing
    def work(ready, name):
        ready.wait()
        kc.Cache().get_or_compile(key(name), lambda: binary(name))
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(64)
    workers = [context.Process(target=work, args=(ready, name)) for name in range(64)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    print(json.dumps([worker.exitcode for worker in workers]))
    """
    assert run(code) == ([0] * 64, "")
    assert cli("verify", "--json").items() >= {"checked": 64, "damaged": [], "leftovers": 0}.items()
    assert cli("stats", "--json").items() >= {"compiles": 64, "errors": 0}.items()
    assert sorted(os.listdir(folder / "kc-v2")) == ["counters", "locks", "store"]


def test_a_writer_stopped_in_a_transaction_holds_up_no_reader_and_one_write(folder):
    kc.Cache().insert(entry("old"))
    writer = start("""
    from kernelcache.storage.local import eviction
    eviction.evict = lambda *_, **__: (print(flush=True), os.kill(os.getpid(), signal.SIGSTOP), ([], False))[2]
    kc.Cache().insert(entry("stopped"))
    """)
    writer.stdout.readline()
    code = """
    pauses, real_sleep = [], time.sleep
    time.sleep = lambda seconds: pauses.append(seconds) or real_sleep(seconds)
    def paused(action):
        pauses.clear()
        action()
        return sum(pauses)
    def read():
        assert kc.Cache().get(key("old")).binary == binary("old")
    def write():
        assert kc.Cache().get_or_compile(key("new"), lambda: binary("new")).binary == binary("new")
    print(json.dumps([paused(action) for action in (read, write, write, read)]))
    """
    try:
        (read, first_write, second_write, read_again), warnings = run(code)
    finally:
        writer.send_signal(signal.SIGCONT)
    assert read == second_write == read_again == 0
    assert 0 < first_write < 3.1
    assert warnings.count("\n") == 1
    assert "stopped process" in warnings
    assert finish(writer)[1] == ""
    assert key("stopped") in kc.Cache()


def test_kill_9_during_writes_leaves_no_wrong_read_and_orphans_are_swept(folder, cli):
    code = """
    cache = kc.Cache()
    for name in range(int(sys.argv[1]), 10**9):
        cache.insert(entry(name, 50_000))
        print(flush=True)
    """
    for round_number in range(8):
        writer = start(code, round_number * 10**6)
        writer.stdout.readline()
        time.sleep(round_number * 0.003)
        writer.kill()
        writer.communicate()
    # This one dies at the worst moment for sure: its file is written and its row is not committed.
    dying = (
        "from kernelcache.storage.local import eviction\neviction.evict = lambda *_, **__: os.kill(os.getpid(), 9)\n"
    )
    start(dying + "kc.Cache().insert(entry('lost'))").communicate()
    rows = cli("ls", "--json")
    assert all(kc.Cache().get(key(row["name"])).binary == binary(row["name"], 50_000) for row in rows)
    assert len(record_files(folder)) - len(rows) == cli("verify", "--json")["leftovers"] > 0
    run("kc.Cache().insert(entry('lost'))")
    shard = key("lost").id[:2]
    assert len(os.listdir(store_of(folder) / shard)) == sum(row["id"][:2] == shard for row in cli("ls", "--json"))
    start(dying + "kc.Cache().insert(entry('lost again'))").communicate()
    cli("prune")
    assert len(record_files(folder)) == len(rows) + 1


def test_fork_while_other_threads_are_in_the_cache_and_in_both_compilers(folder):
    code = """
    import itertools
    from kernelcache.compilers.cc import toolchain as c
    from kernelcache.compilers.nvrtc import toolchain as cuda
    done, names = threading.Event(), itertools.count()
    def forever(action):
        def loop():
            while not done.is_set():
                action()
        thread = threading.Thread(target=loop)
        thread.start()
        return thread
    def build(toolchain, target):
        return toolchain.find(None).compile(b"typedef int t;", toolchain.OPTIONS, target).binary
    kc.Cache().insert(entry("before"))
    threads = [forever(lambda: kc.Cache().get_or_compile(key(next(names)), lambda: b"1")),
               forever(lambda: build(cuda, "sm_90")), forever(lambda: build(c, "x86-64"))]
    statuses = []
    for number in range(12):
        time.sleep(0.01)
        if (child := os.fork()) == 0:
            signal.alarm(100)
            assert kc.Cache().get(key("before")).binary == binary("before")
            kc.Cache().get_or_compile(key(f"child {number}"), lambda: build(cuda, "sm_90"))
            os._exit(0 if kc.stats().compiles == 1 else 1)
        statuses.append(os.waitpid(child, 0)[1])
    done.set(), [thread.join() for thread in threads]
    print(json.dumps([statuses, next(names)]))
    """
    (statuses, written), warnings = run(code, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert statuses == [0] * 12
    assert warnings == ""
    assert len(kc.Cache()) == 1 + 12 + written


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_counts_include_short_lived_workers(folder, cli, tmp_path, method):
    (tmp_path / "work.py").write_text(
        "import kernelcache as kc\ndef work():\n    cache = kc.Cache()\n"
        "    [cache.get_or_compile(kc.Key({}), bytes) for _ in range(5)]\n"
    )
    code = f"""
    import multiprocessing, work
    work.work()
    for _ in range(3):
        worker = multiprocessing.get_context("{method}").Process(target=work.work)
        worker.start(), worker.join()
    """
    run(code, env={"PYTHONPATH": tmp_path})
    assert cli("stats", "--json").items() >= {"compiles": 1, "disk_hits": 3, "memory_hits": 16}.items()
    assert (folder / "kc-v2/counters").stat().st_size == 2 * 256


def test_a_kill_loses_only_the_memory_hits_since_the_last_other_count(folder, cli):
    code = """
    cache = kc.Cache()
    cache.get_or_compile(key("a"), bytes), cache.get(key("a")), cache.get(key("b")), cache.get(key("a"))
    os.kill(os.getpid(), signal.SIGKILL)
    """
    start(code).communicate()
    assert cli("stats", "--json").items() >= {"compiles": 1, "misses": 2, "memory_hits": 1}.items()


def test_zeroing_reaches_a_running_process(folder, cli):
    process = start("kc.Cache().get(key('a')), print(flush=True), sys.stdin.readline(), kc.Cache().get(key('a'))")
    process.stdout.readline()
    assert cli("stats", "--json")["misses"] == 1
    assert cli("stats", "--zero", "--json")["misses"] == 0
    finish(process)
    assert cli("stats", "--json")["misses"] == 1


def test_readers_are_unharmed_by_eviction(folder, tmp_path):
    reader = start(
        """
        hits = 0
        while not os.path.exists(sys.argv[1]):
            for name in range(20):
                if found := kc.Cache().get(key(name)):
                    assert found.binary == binary(name, 1000 * name)
                    hits += 1
                    open(sys.argv[2], "w").close()
        print(json.dumps([hits, kc.stats().errors]))
        """,
        *(tmp_path / "stop", tmp_path / "reading"),
    )
    kc.Cache().insert(entry(1, 1000))
    wait_until((tmp_path / "reading").exists)
    for turn in range(1500):
        kc.Cache(max_size=60_000).insert(entry(turn % 20, 1000 * (turn % 20)))
    (tmp_path / "stop").touch()
    (hits, errors), warnings = finish(reader)
    assert hits > 0
    assert (errors, warnings) == (0, "")
