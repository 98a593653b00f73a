"""Real jobs, alone or under `run`, and ways to signal and watch them."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.processes import TIMEOUT, wait_until

KERNELCACHE = [sys.executable, "-m", "kernelcache"]
RUN = [*KERNELCACHE, "run", "--"]
PYTHON = [sys.executable, "-S", "-E"]
LISTENER = [*PYTHON, str(Path(__file__).with_name("signal_job.py"))]
CATCHABLE = sorted(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))
# The listener takes the lowest pending signal first, and `run` keeps their order. So this one comes after all others.
LAST = CATCHABLE[-1]
NOTHING = "kernelcache: nothing went through the cache\nkernelcache: 0 hits, 0 misses, 0.0 ms saved\n"


def under_run(*command, **options):
    return subprocess.run([*RUN, *map(str, command)], capture_output=True, text=True, timeout=TIMEOUT, **options)


def python(code, **options):
    return under_run(sys.executable, "-c", code, **options)


def default_signals():
    """Whatever started the tests may have left some ignored."""
    for number in CATCHABLE:
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def started(command, **options):
    """Gives the process, in a session of its own, and afterwards kills what is left of its group."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    grouping = {} if "process_group" in options else {"start_new_session": True}
    options = {**pipes, **grouping, "preexec_fn": default_signals, "bufsize": 0, **options}
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            for pid in family(process.pid) if process.returncode is None else ():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def number_from(process):
    assert select.select([process.stdout], [], [], TIMEOUT)[0]
    return int(process.stdout.readline())


def heard(process, through=None):
    """Lists the signals that the listener has got since the last call, once none can be on its way."""
    os.kill(through or process.pid, LAST)
    return sorted(iter(lambda: number_from(process), LAST))


def stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return ["Z", "0"]


def is_stopped(pid):
    return stat(pid)[0] == "T"


def has_a_signal_pending(pid):
    return f"ShdPnd:\t{0:016}" not in Path(f"/proc/{pid}/status").read_text()


def is_gone(pid):
    return stat(pid)[0] in "ZX"


def children(pid):
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit() and stat(name)[1] == str(pid))


def family(pid):
    return [pid, *(each for child in children(pid) for each in family(child))]


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_text()


def settled_bystander(run, job):
    """Returns the bystander's id, once it has taken the job's name."""
    wait_until(lambda: len(children(run)) == 2)
    (pid,) = set(children(run)) - {job}
    wait_until(lambda: Path(f"/proc/{pid}/comm").read_text() == Path(f"/proc/{job}/comm").read_text())
    return pid
