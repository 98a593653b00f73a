"""A process's part in a run of KERNELCACHE_AUTO. It joins at its first lookup, and leaves as it exits.

The first to join starts the job's *watcher*, a process that does what `kernelcache run` does beside a job. The last
root to leave waits for the report, since a container or a Slurm step ends with it, and prints the summary.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import os
import sys
import time

from ..startup import sitecustomize as hook
from . import processes, roots, wire

_JOIN_SECONDS, _LEAVE_SECONDS = 10.0, 30.0
# A socket that stays bound and does not answer, for this many tries in about a second, is no watcher's.
_MAX_REFUSALS = 100
_BACKLOG = 4096
# A process that is older than this at the job's first lookup is taken for a server, whose age is not the job's.
_MAX_AGE_SECONDS = 3600.0
# Its parent exits at once, so the job has no child to wait for. A scheduler signals all of a job's processes, and
# the watcher ends when the job does.
_WATCHER = """
import os, signal, sys
for name in "HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "CHLD":
    signal.signal(getattr(signal, "SIG" + name), signal.SIG_DFL if name == "CHLD" else signal.SIG_IGN)
if os.fork():
    os._exit(0)
sys.path += sys.argv[1:]
sys.argv[:] = ["kernelcache"]
from kernelcache.cli.commands.watching import main
main()
"""

_root: roots.Root | None = None
# The socket of the run that this process, or the one that it was forked from, has joined.
_address = b""
# That run's folder, if the run may end before this process does.
_folder = ""
# Each root that this process has had or been. A job that renames itself has a run under each name.
_roots: list[roots.Root] = []


def prepare() -> bool:
    """Finds a starting process's job, and returns whether the process is its root."""
    global _root
    # It may have been a root before an exec.
    _roots.extend(filter(None, (roots.inherited(), _root := roots.at_start())))
    # It is registered before the program's own, so it runs after them, once the uploads and the journal are done.
    atexit.register(_leave)
    return bool(_root and _root.process == processes.this())


def join(ray: list[str]) -> str:
    """Joins the job's run, which it starts if there is none. Returns its folder, or "" for a process of no job.

    `ray` is from `ray_job`. Raises OSError if there can be no run.
    """
    global _root, _address, _folder
    has_outlived, _folder = has_outlived_its_run(), ""
    if _root is None:
        return ""
    if not processes.is_alive(processes.this()):
        raise OSError("/proc does not show it")
    if (is_gone := _is_gone(_root)) or not _address:
        _roots.append(_root := roots.by_now(_root, ray[0] if ray else "", is_gone=is_gone))
        _address = _address_of(_root)
    started = time.monotonic() if has_outlived else _start_of_the_job(_root)
    request = [wire.JOIN, processes.this(), _root.process, _root.kind, _root.program, str(started), *sys.orig_argv]
    try:
        folder = _join_at(_address, request, ray)
    except PermissionError:
        _address = wire.address_of(os.urandom(16).hex())
        folder = _join_at(_address, request, ray)
    hook.write_notes_to(folder)
    _folder = "" if _root.process == processes.this() else folder
    return folder


def has_outlived_its_run() -> bool:
    """Whether the run that this process joined has ended with its root, so that a lookup must start another."""
    return bool(_folder and not os.access(_folder, os.F_OK) and _root and _is_gone(_root))


def _is_gone(root: roots.Root) -> bool:
    return not processes.is_alive(root.process) or wire.has_left(root.process)


def _start_of_the_job(root: roots.Root) -> float:
    """It is the root's start, or else this process's, or else now. A notebook's kernel and a Ray worker idle first."""
    now = time.monotonic()
    starts = () if root.kind in (roots.NOTEBOOK, roots.RAY_WORKER) else (float(root.started), roots.started)
    return next((start for start in starts if 0 <= now - start <= _MAX_AGE_SECONDS), now)


def _address_of(root: roots.Root) -> bytes:
    return wire.address_of(root.place, root.group, root.job)


def _join_at(address: bytes, request: list[str], ray: list[str]) -> str:
    """Raises PermissionError if the socket is another user's, or its watcher sees other files."""
    refusals, has_started = 0, False
    while True:
        try:
            folder, fault = wire.ask(address, request, _JOIN_SECONDS)
            break
        except ConnectionError:
            if has_started:
                raise
            if (refusals := refusals + 1) > _MAX_REFUSALS:
                raise PermissionError("the job's socket is taken") from None
        if not (has_started := _start_watcher(address, ray)):
            time.sleep(0.01)
    if fault:
        raise OSError(fault)
    if not os.path.isdir(folder):
        raise PermissionError("the run's folder cannot be seen")
    return folder


def _start_watcher(address: bytes, ray: list[str]) -> bool:
    """Returns False if another process was quicker. The name can be bound only once, which settles that."""
    import subprocess

    listener = wire.new_socket()
    try:
        try:
            listener.bind(address)
        except OSError:
            return False
        listener.listen(_BACKLOG)
        subprocess.run(
            [_python(), "-P", "-c", _WATCHER, *map(str, sys.path)],
            env={**os.environ, "KERNELCACHE_AUTO": "0", hook.RAY_VARIABLE: " ".join(ray)},
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return True
    finally:
        listener.close()


def _python() -> str:
    # A program that embeds Python has its own path there.
    is_python = os.path.basename(sys.executable or "").startswith("python")
    return sys.executable if is_python else os.path.join(sys.prefix, "bin", "python3")


def ray_job() -> list[str]:
    """Asks Ray for the calling thread's job, cluster and task. A worker's variables may be older than its job."""
    if not (ray := sys.modules.get("ray")):
        return []
    try:
        if not ray.is_initialized():
            return []
        context = ray.get_runtime_context()
        is_worker = _root and _root.kind == roots.RAY_WORKER
        function = context.get_task_function_name() if is_worker and context.get_task_id() else ""
        return [context.get_job_id(), context.get_session_name(), function or ""]
    # It is another version of Ray.
    except Exception:
        return []


def _leave() -> None:
    this, addresses = processes.this(), []
    try:
        if own := [root for root in _roots if root.process == this]:
            # Under the name that it has given last, only its children may have joined.
            addresses = [*map(_address_of, [*own, roots.by_now(own[-1])])]
            wire.say_left(this)
    except OSError:
        pass
    for address in dict.fromkeys(filter(None, [*addresses, _address])):
        try:
            (summary,) = wire.ask(address, [wire.LEAVE, this, _status()], _LEAVE_SECONDS)
            _say(summary)
        except TimeoutError:
            _say(f"kernelcache: the run's report was not done in {_LEAVE_SECONDS:g} s, and goes on in the background\n")
        # Most often nothing was compiled, so that there is no watcher. Ctrl-C ends the wait.
        except (OSError, ValueError, KeyboardInterrupt):
            pass


def _status() -> str:
    """Returns the exit status, or "". Python tells an exit handler of none but that of an uncaught exception."""
    trace = getattr(sys, "last_traceback", None)
    # A prompt, a debugger and pytest set that too, and another hook may exit as it likes.
    if not trace or hasattr(sys, "ps1") or sys.flags.inspect or sys.excepthook is not sys.__excepthook__:
        return ""
    if trace.tb_frame.f_back or trace.tb_frame.f_globals.get("__name__") not in ("__main__", "runpy"):
        return ""
    return "-2" if sys.last_type is KeyboardInterrupt else "1"


def _say(text: str) -> None:
    """Writes to stderr. A closed pipe must not change the exit status, by SIGPIPE or by what is left in a buffer."""
    if text and _root and _root.kind in (roots.PLAIN, roots.WORKER) and sys.__stderr__:
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGPIPE])
        try:
            os.write(sys.__stderr__.fileno(), os.fsencode(text))
        except (OSError, ValueError):
            pass
        finally:
            _signal.sigtimedwait([_signal.SIGPIPE], 0)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
