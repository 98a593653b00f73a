"""What a signal handler of the job raises reaches the job, wherever in the cache the signal lands."""

import gc
import signal
import weakref
from contextlib import suppress

import pytest

import kernelcache as kc
from tests.artifacts import key
from tests.processes import run

pytestmark = pytest.mark.interpreter

TIMING_OUT = """
import itertools, random
raised, numbers, chance = [], itertools.count(), random.Random(0)

def ring(*_):
    raised.append(TimeoutError("the job's own"))
    raise raised[0]

signal.signal(signal.SIGALRM, ring)
# Python drops what is raised in a destructor, in any program. A claim's two are silent about it.
sys.unraisablehook = lambda _: raised.clear()
DESTRUCTORS = ("__del__", "_on_close")

def step(number):
    {}

step(next(numbers))
started = time.monotonic()
step(next(numbers))
longest, lost, caught = time.monotonic() - started, 0, 0
while caught + lost < {}:
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00001, longest))
        step(next(numbers))
        signal.setitimer(signal.ITIMER_REAL, 0)
        lost += sum(each.__traceback__.tb_frame.f_code.co_name not in DESTRUCTORS for each in raised)
    except TimeoutError:
        caught += 1
    raised.clear()
step(next(numbers))
print(json.dumps([lost, kc.stats().errors, signal.getsignal(signal.SIGALRM) is ring]))
"""
STEPS = {
    "store": ("kc.Cache().get_or_compile(key(str(number)), bytes), kc.Cache().get(key(str(number)))", 100),
    "adapter": ("kc.Adapter('tiny').memo('fact', lambda: key(str(number)), lambda: 1)", 100),
    "compile_cuda": ("kc.compile_cuda(f'__global__ void k{number}() {{}}', target='sm_90')", 15),
    "jit": ("kc.jit(lambda x: sum([np.sin(x)] * (number + 2)))(np.ones(3))", 8),
}


@pytest.mark.parametrize("name", STEPS)
def test_an_alarms_timeout_is_not_taken_for_a_fault_of_the_disk(folder, name):
    assert run(TIMING_OUT.format(*STEPS[name])) == ([0, 0, True], "")


@pytest.fixture
def alarm():
    """Returns a function that raises TimeoutError by way of a signal."""

    def ring(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, ring)
    yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def test_a_build_can_catch_its_own_timeout(folder, alarm):
    def build():
        with pytest.raises(TimeoutError):
            alarm()
        return b"built"

    assert kc.Cache().get_or_compile(key("a"), build).binary == b"built"
    assert kc.Adapter("tiny").run("b", key=key("b"), build=build, save=bytes, load=bytes) == b"built"


def test_it_is_raised_as_it_was_even_if_a_library_has_swallowed_it(alarm):
    with pytest.raises(TimeoutError) as raised, kc.Adapter("tiny").guard(), suppress(BaseException):
        alarm()
    assert raised.value.__context__ is None


def test_a_handler_that_is_set_during_a_lookup_stays(alarm):
    with kc.Adapter("tiny").guard():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN


def test_a_handler_that_is_put_back_after_a_lookup_raises_as_ever(alarm):
    with kc.Adapter("tiny").guard():
        saved = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, saved)
    with pytest.raises(TimeoutError):
        alarm()


def test_a_native_handler_that_was_set_over_pythons_stays(folder):
    code = """
    import faulthandler
    signal.signal(signal.SIGUSR1, lambda *_: print("Python's", file=sys.stderr))
    faulthandler.register(signal.SIGUSR1)
    kc.Cache().get(key("a"))
    signal.raise_signal(signal.SIGUSR1)
    """
    said = run(code)[1]
    assert "most recent call first" in said
    assert "Python's" not in said


def test_a_child_that_is_forked_during_a_lookup_gets_its_own_timeouts():
    code = """
    def ring(*_):
        raise TimeoutError
    signal.signal(signal.SIGUSR1, ring)
    with kc.Adapter("tiny").guard():
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGUSR1)
            except BaseException as error:
                os._exit(type(error) is not TimeoutError)
    print(os.waitpid(child, 0)[1])
    """
    assert run(code)[0] == 0


def test_a_handler_can_catch_what_another_raises_in_it(alarm):
    def patient(*_):
        with pytest.raises(TimeoutError):
            alarm()
        ran.append(True)

    ran, previous = [], signal.signal(signal.SIGUSR2, patient)
    try:
        with kc.Adapter("tiny").guard():
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert ran


def test_a_handler_that_another_has_set_is_heard_too(alarm):
    ring = signal.signal(signal.SIGUSR1, lambda *_: signal.signal(signal.SIGUSR1, ring))
    with pytest.raises(TimeoutError), kc.Adapter("tiny").guard(), suppress(OSError):
        alarm(), alarm()
    assert signal.getsignal(signal.SIGUSR1) is ring


def test_no_cycle_keeps_what_a_timeout_has_left_behind(alarm):
    def step():
        left.add(_claim := kc.Cache().find(kc.Query(key("a"))))
        with kc.Adapter("tiny").guard():
            alarm()

    left = weakref.WeakSet()
    gc.disable()
    try:
        with suppress(TimeoutError):
            step()
        assert not left
    finally:
        gc.enable()
