"""`run` is transparent. Most tests run one job with and without it, and compare what the job or its parent saw."""

import fcntl
import itertools
import json
import os
import pty
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from kernelcache.workflows.run.scratch import scratch_folder
from kernelcache.workflows.run.supervising.ledger import Ledger
from tests.cli.jobs import (
    CATCHABLE,
    KERNELCACHE,
    LAST,
    LISTENER,
    PYTHON,
    RUN,
    children,
    command_line,
    default_signals,
    family,
    has_a_signal_pending,
    heard,
    is_gone,
    is_stopped,
    number_from,
    settled_bystander,
    started,
    stat,
)
from tests.processes import TIMEOUT, require_privilege, wait_until

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.interpreter]

PREWARM = [*KERNELCACHE, "prewarm", "--target", "sm_90", "--"]
# SIGCONT and the signals that stop drop each other while they are pending, so it is sent apart from them.
ALL_AT_ONCE = [number for number in CATCHABLE if number not in (signal.SIGCONT, LAST)]
SAVES_ON_ITS_WAY_OUT = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
try:
    print(os.getpid(), flush=True)
    while True:
        time.sleep(0.01)
except KeyboardInterrupt:
    sys.exit(4)
finally:
    # Long enough for a second copy of the signal to come.
    time.sleep(0.5)
    print("saved")
"""
SLEEPER = ["sh", "-c", "echo $$; exec sleep 1000"]


def alone_and_under_run(scene, wrapper=RUN):
    """Returns what a scene gives, which must not depend on whether its job is wrapped."""
    alone, wrapped = scene([]), scene(wrapper)
    assert wrapped == alone
    return alone


def to_the_process(process, number):
    os.kill(process.pid, number)


def to_the_group(process, number):
    os.killpg(process.pid, number)


@pytest.mark.parametrize("send", [to_the_process, to_the_group])
@pytest.mark.parametrize("wrapper", [RUN, [*RUN, *RUN], PREWARM], ids=["run", "nested", "prewarm"])
def test_every_signal_arrives_once(send, wrapper):
    def scene(wrapper):
        with started([*wrapper, *LISTENER]) as process:
            number_from(process)
            for number in ALL_AT_ONCE:
                send(process, number)
            first = heard(process)
            send(process, signal.SIGCONT)
            return first, heard(process)

    assert alone_and_under_run(scene, wrapper) == (ALL_AT_ONCE, [signal.SIGCONT])


def test_a_signal_to_each_process_in_any_order_arrives_once():
    numbers = [signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGXCPU, signal.SIGRTMIN]

    def scene(wrapper):
        with started([*wrapper, *LISTENER]) as process:
            number_from(process)
            for number, order in zip(numbers, itertools.cycle(itertools.permutations(family(process.pid)))):
                for pid in order:
                    os.kill(pid, number)
                    # Lets each act on it before the next has it.
                    time.sleep(0.01)
            return heard(process)

    assert alone_and_under_run(scene) == numbers


def test_real_time_signals_keep_their_count():
    def scene(wrapper):
        with started([*wrapper, *LISTENER]) as process:
            number_from(process)
            for send in [to_the_group, to_the_process, to_the_process, to_the_group] * 5:
                send(process, signal.SIGRTMIN)
            return heard(process)

    assert alone_and_under_run(scene) == [signal.SIGRTMIN] * 20


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_job_that_takes_a_while_to_save_after_a_signal_to_its_group_saves(number):
    def scene(wrapper):
        with started([*wrapper, *PYTHON, "-c", SAVES_ON_ITS_WAY_OUT]) as process:
            number_from(process)
            to_the_group(process, number)
            return process.communicate(timeout=TIMEOUT)[0], process.returncode

    assert alone_and_under_run(scene) == (b"saved\n", 3 if number == signal.SIGTERM else 4)


def test_timeout_which_signals_its_child_and_then_its_group_lets_a_job_save():
    # Alone, the job gets the two signals as one or as two, by chance.
    with started(["timeout", "--preserve-status", "1000", *RUN, *PYTHON, "-c", SAVES_ON_ITS_WAY_OUT]) as process:
        number_from(process)
        to_the_process(process, signal.SIGALRM)
        assert (process.communicate(timeout=TIMEOUT)[0], process.returncode) == (b"saved\n", 3)


def test_a_signal_to_the_group_does_not_swallow_a_later_or_an_earlier_one_to_run_alone():
    ledger = Ledger()
    ledger.add([signal.SIGTERM], [], now=0.0)
    ledger.add([signal.SIGTERM], [signal.SIGTERM], now=0.2)
    ledger.add([signal.SIGTERM], [], now=0.21)
    # Nor does one that only the bystander got, long before.
    ledger.add([], [signal.SIGUSR1], now=0.3)
    ledger.add([signal.SIGUSR1], [], now=5.0)
    assert ledger.take_due(10.0) == [signal.SIGTERM, signal.SIGTERM, signal.SIGUSR1]


def test_a_pattern_that_matches_run_or_the_job_or_both_signals_the_job_once():
    with started([*RUN, "sh", "-c", 'exec "$@"', "launch.sh", *LISTENER]) as process:
        job = number_from(process)
        bystander = settled_bystander(process.pid, job)
        wait_until(lambda: "launch.sh" not in command_line(bystander))
        patterns = ["signal_job.py", "kernelcache\0run", "launch.sh"]
        for number, pattern in enumerate(patterns, signal.SIGRTMIN):
            # As `pkill -f` does, but among our own processes.
            for pid in family(process.pid):
                if pattern in command_line(pid):
                    os.kill(pid, number)
        assert heard(process) == [signal.SIGRTMIN + at for at in range(3)]


def test_a_job_that_makes_a_group_of_its_own_still_gets_each_signal_once():
    def scene(wrapper):
        with started([*wrapper, *LISTENER, "--own-group"]) as process:
            number_from(process)
            to_the_group(process, signal.SIGTERM)
            first = heard(process)
            for pid in family(process.pid):
                os.kill(pid, signal.SIGUSR1)
            return first, heard(process)

    assert alone_and_under_run(scene) == ([signal.SIGTERM], [signal.SIGUSR1])


def test_a_bystander_that_is_killed_is_replaced():
    with started([*RUN, *LISTENER]) as process:
        job = number_from(process)
        os.kill(settled_bystander(process.pid, job), signal.SIGKILL)
        assert heard(process) == []
        to_the_group(process, signal.SIGTERM)
        assert heard(process) == [signal.SIGTERM]


def test_a_terminals_keys_size_and_hang_up_arrive_once():
    def take_the_terminal():
        default_signals()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def scene(wrapper):
        ours, theirs = pty.openpty()
        with open(theirs), started([*wrapper, *LISTENER], stdin=theirs, preexec_fn=take_the_terminal) as process:
            number_from(process)
            os.write(ours, b"\x03\x1c\x1a")
            termios.tcsetwinsize(ours, (50, 50))
            keys = sorted(number_from(process) for _ in range(4)) + heard(process)
            os.close(ours)
            return keys, sorted(number_from(process) for _ in range(2)) + heard(process)

    keys = [signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH]
    assert alone_and_under_run(scene) == (keys, [signal.SIGHUP, signal.SIGCONT])


ASKS = "print('asks', 6 * 7, flush=True); print('got', input() * 2, flush=True); print('got', input() * 2)"


@pytest.mark.parametrize(
    "job", [["timeout", "1000", *PYTHON, "-c", ASKS], [*PYTHON, "-c", f"import os; os.setpgrp(); {ASKS}"]]
)
def test_a_job_that_makes_a_group_of_its_own_reads_the_terminal_also_after_ctrl_z(job):
    def take_the_terminal():
        default_signals()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def scene(wrapper):
        ours, theirs = pty.openpty()

        def type_and_await(keys, answer):
            os.write(ours, keys.encode())
            shown = b""
            while answer not in shown:
                assert select.select([ours], [], [], TIMEOUT)[0], shown
                shown += os.read(ours, 4096)

        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        shell = ["bash", "--norc", "--noediting", "+o", "history", "-i"]
        with open(ours), open(theirs), started(shell, preexec_fn=take_the_terminal, **streams) as bash:
            type_and_await(shlex.join([*wrapper, *job]) + "\n", b"asks 42")
            type_and_await("a\n", b"got aa")
            type_and_await("\x1a", b"Stopped")
            # The shell sees only its child stop. A reader that has yet to stop would take the next line.
            (reader,) = (pid for pid in family(bash.pid) if command_line(pid).startswith("\0".join(PYTHON)))
            wait_until(lambda: is_stopped(reader))
            type_and_await("fg; exit $(($? + 5))\nb\n", b"got bb")
            return bash.wait(TIMEOUT)

    assert alone_and_under_run(scene) == 5


def test_a_signal_that_the_job_sends_to_its_parent_does_not_come_back():
    def scene(wrapper):
        job = ["sh", "-c", "kill -USR1 $PPID; sleep 0.6"]
        with started(["sh", "-c", 'trap : USR1; "$@"; exit $?', "sh", *wrapper, *job]) as process:
            return process.wait(TIMEOUT)

    assert alone_and_under_run(scene) == 0


def test_a_signal_is_passed_on_while_watching_the_job_is_blocked():
    code = """
import os, sys
from kernelcache.workflows.run.supervising.supervisor import supervise
def look():
    print(0, flush=True)
    sys.stdin.read()
sys.exit(-supervise(sys.argv[1:], os.environ, look))
"""
    with started([sys.executable, "-c", code, *SLEEPER], stdin=subprocess.PIPE) as process:
        job = number_from(process) + number_from(process)
        to_the_process(process, signal.SIGTERM)
        wait_until(lambda: is_gone(job))
        process.stdin.close()
        assert process.wait(TIMEOUT) == signal.SIGTERM


@pytest.mark.parametrize(("send", "number"), [(to_the_process, signal.SIGTERM), (to_the_group, signal.SIGINT)])
def test_where_senders_cannot_be_told_a_job_still_gets_its_signal_and_saves(send, number):
    as_on_macos = "import signal; del signal.sigtimedwait; from kernelcache.__main__ import main; main()"
    with started([sys.executable, "-c", as_on_macos, "run", "--", *PYTHON, "-c", SAVES_ON_ITS_WAY_OUT]) as process:
        number_from(process)
        # `run` has long had its handlers by then.
        time.sleep(0.3)
        send(process, number)
        said, summary = process.communicate(timeout=TIMEOUT)
    assert (said, b"0 hits" in summary, process.returncode) == (b"saved\n", True, 3 if number == signal.SIGTERM else 4)


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_a_program_keeps_the_handlers_of_its_c_code_after_a_prewarm(name):
    code = f"""
import contextlib, faulthandler, signal, kernelcache as kc
faulthandler.register(signal.{name})
with contextlib.suppress(kc.PrewarmError):
    kc.prewarm("sm_90", ["true"])
signal.raise_signal(signal.{name})
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=TIMEOUT)
    assert (ended.returncode, b"most recent call first" in ended.stderr) == (0, True)


def test_a_job_stops_and_goes_on_and_its_parent_sees_both():
    def scene(wrapper):
        # A group with no parent in its session cannot be stopped by SIGTSTP.
        with started([*wrapper, *SLEEPER], process_group=0) as process:
            job, seen = number_from(process), []
            group, itself = -process.pid, process.pid
            for number, stopped, continued in [
                (signal.SIGTSTP, group, group),
                (signal.SIGTSTP, itself, itself),
                (signal.SIGTTIN, group, itself),
                (signal.SIGSTOP, group, group),
                (signal.SIGSTOP, group, itself),
                (signal.SIGSTOP, itself, itself),
                (signal.SIGSTOP, job, job),
            ]:
                os.kill(stopped, number)
                wait_until(lambda: is_stopped(job) and is_stopped(process.pid))
                seen.append(os.waitid(os.P_PID, process.pid, os.WSTOPPED).si_status == number)
                os.kill(continued, signal.SIGCONT)
                wait_until(lambda: not is_stopped(job) and not is_stopped(process.pid))
                # SIGSTOP would drop a SIGCONT that is still pending.
                wait_until(lambda: not any(map(has_a_signal_pending, family(process.pid))))
            process.terminate()
            return seen, process.wait(TIMEOUT)

    assert alone_and_under_run(scene) == ([True] * 7, -signal.SIGTERM)


def test_a_long_stop_adds_no_signal():
    def scene(wrapper):
        with started([*wrapper, *LISTENER]) as process:
            number_from(process)
            to_the_group(process, signal.SIGSTOP)
            # Longer than any of `run`'s waits.
            time.sleep(0.4)
            to_the_group(process, signal.SIGCONT)
            return heard(process)

    assert alone_and_under_run(scene) == [signal.SIGCONT]


@pytest.mark.parametrize("ignored", [[], [signal.SIGHUP, signal.SIGINT, signal.SIGCHLD, signal.SIGRTMIN]])
def test_ignored_and_blocked_signals_and_open_files_are_inherited(ignored):
    def prepare():
        default_signals()
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR1, signal.SIGTERM] if ignored else [])

    def scene(wrapper):
        commands = [["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status", "missing"], ["ls", "/proc/self/fd"]]
        ended = [subprocess.run([*wrapper, *each], preexec_fn=prepare, capture_output=True) for each in commands]
        return [(each.returncode, each.stdout) for each in ended]

    (status, lines), _ = alone_and_under_run(scene)
    assert (status, lines.count(b"Sig")) == (2, 2)


@pytest.mark.parametrize("locale", [{}, {"LANG": "C"}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
def test_a_script_with_no_first_line_runs_in_the_locale_that_it_was_given(locale, tmp_path):
    # It hides a program that is later on the path.
    (tmp_path / "true").write_text('echo "$1 ${LC_CTYPE-unset}"')
    (tmp_path / "true").chmod(0o700)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", **locale}

    def scene(wrapper):
        with started(["env", *wrapper, "true", "in"], env=environment) as process:
            return process.communicate(timeout=TIMEOUT)[0].decode()

    assert alone_and_under_run(scene) == f"in {locale.get('LC_CTYPE', 'unset')}\n"


def test_a_job_runs_with_no_temporary_folder_and_is_told_when_that_is_full(tmp_path):
    works = shutil.which("unshare") and subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode == 0
    require_privilege(works, "to make a mount namespace")
    script = """
    mount -t tmpfs -o size=64k none "$0" && TMPDIR="$0" "$@" sh -c 'cat /dev/zero > "$TMPDIR/all"; echo filled'
    for each in /tmp /var/tmp; do mount --rbind $each $each && mount -o remount,bind,ro $each; done
    cd /proc && env -u TMPDIR -u TEMP -u TMP "$@" echo ran
    """
    ended = subprocess.run(["unshare", "-m", "sh", "-c", script, tmp_path, *RUN], capture_output=True, text=True)
    assert (ended.stdout.split(), ended.stderr.count(f"{tmp_path} is full")) == (["filled", "ran"], 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE, signal.SIGXCPU, signal.SIGRTMIN + 1])
def test_death_by_a_signal_is_passed_on(number, tmp_path):
    def scene(wrapper):
        with started([*wrapper, *SLEEPER], cwd=tmp_path) as process:
            number_from(process)
            to_the_process(process, number)
            return b"Traceback" in process.communicate(timeout=TIMEOUT)[1], process.returncode

    assert alone_and_under_run(scene) == (False, -number)


@pytest.mark.parametrize("wrapper", [RUN, PREWARM], ids=["run", "prewarm"])
def test_a_killed_run_takes_its_jobs_workers_along_and_the_next_removes_its_folder(wrapper, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    # The worker has a session of its own, as under torchrun.
    launcher = ["sh", "-c", 'setsid sh -c "sleep 1000 & echo \\$!; wait" & wait']
    with started([*RUN, *SLEEPER]) as living:
        number_from(living)
        in_use = os.listdir(scratch)
        with started([*wrapper, *launcher]) as process:
            worker, everyone = number_from(process), family(process.pid)
            assert worker in everyone
            process.kill()
            wait_until(lambda: all(map(is_gone, everyone)))
        assert len(os.listdir(scratch)) > len(in_use) == 1
        subprocess.run([*RUN, "true"], check=True, capture_output=True)
        assert os.listdir(scratch) == in_use


def test_a_run_that_is_killed_while_its_group_is_stopped_takes_its_job_along():
    with started([*RUN, *SLEEPER]) as process:
        number_from(process)
        everyone = family(process.pid)
        to_the_group(process, signal.SIGSTOP)
        wait_until(lambda: all(map(is_stopped, everyone)))
        process.kill()
        wait_until(lambda: all(map(is_gone, everyone)))


def test_a_link_or_a_folder_of_another_user_machine_or_version_is_not_removed(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with scratch_folder() as path:
        stem = path[:-1]
    (precious := tmp_path / "precious").mkdir()
    (precious / "file").touch()
    os.mkdir(f"{stem}0")
    os.symlink(precious, f"{stem}0/link")
    os.symlink(precious, f"{stem}1")
    os.mkdir(scratch / f".kernelcache-run-{'0' * 8}-{'0' * 16}")
    (from_before_a_reboot := scratch / f".kernelcache-run-{'0' * 8}-{'1' * 16}").mkdir()
    os.utime(from_before_a_reboot, (0, 0))
    os.mkdir(scratch / ".kernelcache-run-a1b2c3d4")
    if os.geteuid() == 0:
        os.mkdir(f"{stem}2")
        os.chown(f"{stem}2", 61_003, -1)
    before = set(scratch.iterdir())
    with scratch_folder():
        pass
    assert before - set(scratch.iterdir()) == {Path(f"{stem}0"), from_before_a_reboot}
    assert (precious / "file").exists()


@pytest.fixture(params=[[], ["--mount-proc"]], ids=["the host's proc", "its own proc"])
def container(request):
    command = ["unshare", "--pid", "--fork", "--kill-child", *request.param]
    works = shutil.which("unshare") and subprocess.run([*command, "true"], capture_output=True).returncode == 0
    require_privilege(works, "to make a PID namespace")
    return command


def test_as_a_containers_first_process_it_reaps_orphans_and_passes_signals_on(container):
    with started([*container, *RUN, "sh", "-c", '(true &); (true &); exec "$@"', "sh", *LISTENER]) as process:
        number_from(process)
        (run,) = children(process.pid)
        wait_until(lambda: len(children(run)) == 2)
        os.kill(run, signal.SIGTERM)
        for pid in family(run):
            os.kill(pid, signal.SIGUSR1)
        assert heard(process, through=run) == [signal.SIGUSR1, signal.SIGTERM]
    with started([*container, *RUN, *SLEEPER]) as process:
        number_from(process)
        os.kill(*children(process.pid), signal.SIGTERM)
        assert b"0 hits" in process.communicate(timeout=TIMEOUT)[1]
        assert process.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_after_the_job_has_ended_lose_neither_its_status_nor_its_report(number, tmp_path):
    command = [*KERNELCACHE, "run", "--report", tmp_path / "r.json", "--", "sh", "-c", "echo $$; exit 7"]
    with started(command) as process:
        job = number_from(process)
        while not is_gone(job):
            time.sleep(0)
        while process.poll() is None:
            to_the_process(process, number)
            time.sleep(0.0005)
        lines = process.stderr.read().decode().splitlines()
    assert process.returncode == json.loads((tmp_path / "r.json").read_text())["status"] == 7
    assert "0 hits" in lines[-1]
    assert all(line.startswith("kernelcache: ") for line in lines)


def test_ctrl_c_ends_the_wait_for_a_silent_remote_after_the_job(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("KERNELCACHE_REMOTE", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", str(2 * TIMEOUT))
        command = [*KERNELCACHE, "run", "--report", tmp_path / "r.json", "--", "sh", "-c", "echo $$; exit 7"]
        with started(command) as process:
            job = number_from(process)
            wait_until(lambda: not os.path.exists(f"/proc/{job}"))
            to_the_group(process, signal.SIGINT)
            said = process.communicate(timeout=TIMEOUT)[1]
    assert process.returncode == json.loads((tmp_path / "r.json").read_text())["status"] == 7
    assert b"0 hits" in said
    assert b"Traceback" not in said


def test_ctrl_c_while_a_job_waits_for_its_uploads_at_exit_prints_no_traceback(monkeypatch):
    code = """
import atexit, os, kernelcache as kc
from kernelcache.storage.revocation_watch import RevocationWatch
# As if it still answered reads.
RevocationWatch._ask_once = lambda *_: True
kc.Cache().insert(kc.Entry(kc.Key({}), b"kernel"))
atexit.register(print, os.getpid(), flush=True)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("KERNELCACHE_REMOTE", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", str(2 * TIMEOUT))
        with started([*RUN, sys.executable, "-c", code]) as process:
            job = number_from(process)
            # It sleeps in that wait, and not just once for the interpreter's lock.
            states = (time.sleep(0.02) or stat(job)[0] for _ in itertools.count())
            wait_until(lambda: set(itertools.islice(states, 10)) == {"S"})
            to_the_group(process, signal.SIGINT)
            wait_until(lambda: not os.path.exists(f"/proc/{job}"))
            to_the_group(process, signal.SIGINT)
            said = process.communicate(timeout=TIMEOUT)[1]
    assert (process.returncode, b"Traceback" in said, b"owed" in said) == (0, False, True)


# Starts a command as its script does, and presses Ctrl-C at the given function call after our first import.
INTERRUPTED_AT_A_CALL = """
import os, signal, sys
left, me = int(sys.argv[1]), os.getpid()
sys.argv = sys.argv[2:]
def count(frame, event, _):
    global left
    if left != "done" and event == "call" and os.getpid() == me:
        left -= 1
        if left < 0:
            left = "done"
            print("pressed", flush=True)
            os.kill(me, signal.SIGINT)
def start_counting(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("kernelcache/support/__init__.py"):
        sys.setprofile(count)
sys.addaudithook(start_counting)
if sys.argv[0] == "kernelcache":
    from kernelcache.__main__ import main
else:
    from kernelcache.integrations.launcher.main import main
main()
"""


@pytest.mark.parametrize("command", ["kernelcache run -- true", "kernelcache stats", "kernelcache-cc true"])
def test_ctrl_c_at_any_moment_of_a_command_prints_no_traceback(command):
    calls, pressed = 10, 0
    while True:
        with started([sys.executable, "-c", INTERRUPTED_AT_A_CALL, calls, *command.split()]) as process:
            out, err = process.communicate(timeout=TIMEOUT)
        assert b"Traceback" not in err, err.decode()
        assert process.returncode in (0, 1, -signal.SIGINT)
        if b"pressed" not in out:
            break
        calls, pressed = calls * 4, pressed + 1
    assert pressed >= 3


def test_an_interrupt_in_a_destructor_or_at_exit_or_as_another_error_prints_nothing():
    code = """
import atexit, signal, sys
from kernelcache.support import interrupts
press = lambda *_: signal.raise_signal(signal.SIGINT)
def as_another_error():
    try:
        press()
    finally:
        raise ImportError
interrupts.quietly(eval(sys.argv[1]))
"""
    for command in [
        'lambda: type("A", (), {"__del__": press})() and 0',
        "lambda: atexit.register(press)",
        "as_another_error",
    ]:
        with started([sys.executable, "-c", code, command]) as process:
            assert (process.communicate(timeout=TIMEOUT)[1], process.returncode) == (b"", -signal.SIGINT)
