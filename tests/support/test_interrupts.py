"""An interrupt at any moment leaves no lock held. Each test lets a timer raise in real code, many times over."""

import pytest

from tests.processes import PRELUDE, run

pytestmark = pytest.mark.interpreter

INTERRUPTING = """
import faulthandler, fcntl, glob, itertools, random, traceback
# A hang ends with every thread's stack.
faulthandler.dump_traceback_later(200, exit=True)
# As a notebook does, this keeps each traceback, and so all that its frames hold.
caught = []

def interrupt(step, times, longest, after=lambda: None):
    chance, armed = random.Random(0), []
    def ring(*_):
        if armed:
            raise KeyboardInterrupt
    signal.signal(signal.SIGALRM, ring)
    # Python drops an interrupt that lands in a destructor or a fork's hook, so the timer repeats.
    sys.unraisablehook = lambda _: None
    for _ in range(times):
        try:
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00001, longest), 0.5)
            while True:
                step()
        except KeyboardInterrupt as error:
            del armed[:]
            signal.setitimer(signal.ITIMER_REAL, 0)
            caught.append(error)
        after()

def elsewhere(step):
    results = []
    thread = threading.Thread(target=lambda: results.append(step()))
    thread.start(), thread.join()
    return results[0]

def locked_files():
    found = []
    for path in glob.glob(os.environ["KERNELCACHE_DIR"] + "/*/locks/*"):
        with open(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(path)
    return found
"""


def interrupted(code, first="", **options):
    return run(code, prelude=first + PRELUDE + INTERRUPTING, **options)


@pytest.mark.parametrize("body", ["pass", "with lock: pass", "lock.wait(0)", "lock.notify_all()"])
def test_a_lock_is_free_after_its_block(body):
    code = f"""
    from kernelcache.support.locks import Condition
    lock = Condition()
    def step():
        with lock:
            {body}
    interrupt(step, 1000, 0.0001)
    print(json.dumps(elsewhere(lambda: lock.acquire(blocking=False))))
    """
    assert interrupted(code) == (True, "")


def test_a_wait_for_a_lock_can_be_interrupted_and_leaves_it_to_its_holder():
    code = """
    from kernelcache.support.locks import Lock
    lock, taken = Lock(), threading.Event()
    threading.Thread(target=lambda: (lock.acquire(), taken.set(), time.sleep(1000)), daemon=True).start()
    taken.wait()
    interrupt(lock.__enter__, 3, 0.01)
    print(json.dumps(lock.acquire(blocking=False)))
    """
    assert interrupted(code) == (False, "")


def test_a_wait_ends_for_an_interrupt_that_did_not_wake_it():
    code = """
    from kernelcache.support.locks import Flag
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        Flag().wait()
    except KeyboardInterrupt:
        print("true")
    """
    assert interrupted(code) == (True, "")


@pytest.mark.parametrize(
    "step",
    ["function.submit(x).result()", "list(function.stream([x, x, x]))", "function.compile_async(x).result()"],
    ids=["submit", "stream", "compile_async"],
)
def test_calls_on_other_threads_go_on(step):
    code = f"""
    function, x = kc.jit(lambda x: x + 1), np.ones(2)
    function(x)
    interrupt(lambda: {step}, 1000, 0.0005)
    function.compile_async(x).result()
    print(json.dumps(elsewhere(lambda: function.submit(x).result().tolist())))
    """
    assert interrupted(code) == ([2, 2], "")


def test_short_lived_pools_end():
    code = """
    from kernelcache.support import threads
    threads.usable_cores = lambda: 2
    interrupt(lambda: threads.side_by_side(abs, [1, 2]), 500, 0.002)
    print(json.dumps(elsewhere(lambda: threads.side_by_side(abs, [-1, -2]))))
    """
    assert interrupted(code) == ([1, 2], "")


def test_misses_leave_no_entry_locked_and_uploads_go_on(folder, tmp_path):
    (remote := tmp_path / "remote").mkdir()
    code = """
    from kernelcache.storage.local import compile_lock
    cache, names = kc.Cache(), itertools.count()
    def step():
        name = next(names)
        assert cache.get_or_compile(key(name), lambda: binary(name)).binary == binary(name)
    def check():
        assert not locked_files() and not compile_lock._held, traceback.print_exception(caught[-1])
    step()
    interrupt(step, 500, 0.005, check)
    elsewhere(lambda: cache.get_or_compile(key("last"), lambda: b"last"))
    """
    assert interrupted(code, env={"KERNELCACHE_REMOTE": remote})[1] == ""
    fresh = {"KERNELCACHE_REMOTE": remote, "KERNELCACHE_DIR": tmp_path / "fresh"}
    assert run("print(json.dumps(key('last') in kc.Cache()))", env=fresh)[0]


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "print"])
@pytest.mark.parametrize("body", ["pass", "raise LookupError"])
def test_the_entry_and_exit_of_a_claims_block_leave_no_entry_locked(folder, body, handler):
    # The moments are too short for a timer, so each call of one of our functions is interrupted in turn.
    code = f"""
    from kernelcache.storage.local import compile_lock
    cache = kc.Cache()
    def step(left):
        signal.signal(signal.SIGUSR1, {handler})
        def count(frame, event, _):
            nonlocal left
            # A generator that is closed gets no interrupt before it is in its `try`.
            if event == "call" and "kernelcache" in frame.f_code.co_filename and not frame.f_code.co_flags & 0x20:
                if (left := left - 1) < 0:
                    raise KeyboardInterrupt
        sys.setprofile(count)
        try:
            with cache.claim(key("a")) as claim:
                {body}
        except LookupError:
            pass
        finally:
            sys.setprofile(None)
        return claim
    step(10**9)
    for calls in itertools.count():
        try:
            step(calls)
            break
        except KeyboardInterrupt as error:
            caught.append(error)
        assert not locked_files() and not compile_lock._held, traceback.print_exception(caught[-1])
    print(json.dumps(len(caught) > 20))
    """
    assert interrupted(code)[0]


def test_fetches_leave_no_entry_locked(folder, tmp_path):
    (remote := tmp_path / "remote").mkdir()
    code = """
    cache, names = kc.Cache(), itertools.count()
    def check():
        assert not locked_files(), traceback.print_exception(caught[-1])
    cache.get(key("first"))
    interrupt(lambda: cache.get(key(next(names))), 500, 0.002, check)
    print(json.dumps(elsewhere(lambda: cache.get(key("last")))))
    """
    assert interrupted(code, env={"KERNELCACHE_REMOTE": remote}) == (None, "")


def test_ctrl_c_during_a_fork_leaves_the_cache_open_to_other_threads(folder):
    # The signal is pending when the first of our hooks begins.
    first = (
        "import _thread, concurrent.futures.thread, os\nos.register_at_fork(after_in_parent=_thread.interrupt_main)\n"
    )
    code = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.unraisablehook = caught.append
    kc.Cache().insert(entry("a"))
    os.fork() or os._exit(0)
    print(json.dumps([len(caught), elsewhere(lambda: key("a") in kc.Cache())]))
    """
    assert interrupted(code, first)[0] == [1, True]
