"""What must hold in a process that lives long, is interrupted, or runs short of something."""

import os
import time

import pytest

import kernelcache as kc
from tests.artifacts import entry, key, record_files, sql
from tests.processes import PRELUDE, run, start

pytestmark = pytest.mark.interpreter

DESCRIPTORS = 'descriptors = lambda: len(os.listdir("/proc/self/fd"))\n'


def test_thousands_of_interrupts_in_disk_hits_leave_no_lock_and_no_descriptor(folder):
    code = """
    import gc, random
    for name in range(5):
        kc.Cache().insert(entry(name))
    def hits():
        cache = kc.Cache()
        # The first asks the database, and the second a hint.
        return [key(name) in cache and cache.get(key(name)).binary == binary(name) for name in range(5)]
    hits()
    before, chance, caught = descriptors(), random.Random(0), 0
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    # Python drops an interrupt that lands in a weak reference's callback, so the timer repeats.
    sys.unraisablehook = lambda _: None
    while caught < 3000:
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00001, 0.001), 0.5)
            while True:
                assert all(hits())
        except KeyboardInterrupt:
            caught += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    sums, _ = kc.jit(lambda x, y: (x + 1, y * 2))(np.ones(3), np.ones((2, 2), "float32"))
    forking = threading.Thread(target=lambda: os.fork() or os._exit(0))
    forking.start(), forking.join(), gc.collect()
    print(json.dumps([all(hits()), sums.tolist(), descriptors() - before, kc.stats().errors]))
    """
    assert run(code, prelude=PRELUDE + DESCRIPTORS)[0] == [True, [2, 2, 2], 0, 0]


def test_dropped_and_closed_caches_keep_no_descriptors(tmp_path):
    code = """
    kc.Cache(f"{sys.argv[1]}/first").insert(entry("a"))
    start = descriptors()
    for number in range(100):
        kc.Cache(f"{sys.argv[1]}/{number}").get_or_compile(key("a"), bytes)
    dropped, kept = descriptors() - start, []
    for number in range(30):
        with kc.Cache(f"{sys.argv[1]}/{number}") as cache:
            kept.append(cache), cache.get(key("a"))
    print(json.dumps([dropped, descriptors() - start, key("a") in kept[0]]))
    """
    (dropped, closed, still_usable), warnings = run(code, tmp_path, prelude=PRELUDE + DESCRIPTORS)
    # The counter files of the last two folders.
    assert dropped <= 2
    assert closed < 0
    assert still_usable
    assert warnings == ""


def test_a_full_store_from_a_clock_that_was_ahead_makes_room(folder):
    for name in range(10):
        kc.Cache(max_size=12_000).insert(entry(name))
    tomorrow = time.time() + 86_400
    sql(folder, "UPDATE Cache SET store_time = ?", tomorrow)
    for file in record_files(folder):
        os.utime(file, (tomorrow, tomorrow))
    for name in "abcde":
        kc.Cache(max_size=12_000).insert(entry(name))
    assert all(key(name) in kc.Cache() for name in "abcde")


def test_the_next_export_removes_the_draft_of_a_killed_one(folder, tmp_path, cli):
    kc.Cache().insert(entry("a"))
    (out := tmp_path / "out").mkdir()
    code = """
    from kernelcache.cli.main import main
    os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
    main(["export", sys.argv[1]])
    """
    start(code, out / "b.kcb").communicate()
    assert len(os.listdir(out)) == 1
    cli("export", out / "b.kcb")
    assert os.listdir(out) == ["b.kcb"]


@pytest.mark.parametrize("spare", range(5))
def test_a_warm_start_with_no_free_descriptor_names_the_limit_and_loses_nothing(folder, spare):
    code = """
    import resource
    function, hoard = kc.jit(lambda x: x + 1), []
    if sys.argv[1:]:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        try:
            while True:
                hoard.append(open(os.devnull))
        except OSError:
            [hoard.pop().close() for _ in range(int(sys.argv[1]))]
    try:
        print(json.dumps(function(np.ones(1)).tolist()))
    except (kc.KernelCacheError, OSError) as error:
        print(json.dumps(str(error)))
    """
    run(code)
    result, warnings = run(code, spare)
    assert result == [2] or "limit of 64 open file descriptors" in result
    assert all("limit of 64 open file descriptors" in line for line in warnings.splitlines())
    assert "TMPDIR" not in f"{result}{warnings}"
    assert len(kc.Cache()) == 1
