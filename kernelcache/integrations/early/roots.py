"""Tells which job a process belongs to, under KERNELCACHE_AUTO.

A job's *root* is its first Python. It names itself in a variable, which its descendants inherit, and the job's run
lasts as long as it does. Roots that a scheduler has started for one job, such as the tasks of `srun`, share a run.
"""

import os
import sys
import time

from ...support.program import PROGRAM
from . import processes

VARIABLE = "_KERNELCACHE_ROOT"
# A notebook's kernel gets no summary, and nor does a Ray worker, which Ray also kills once it has done its work.
PLAIN, NOTEBOOK, RAY_WORKER = "plain", "notebook", "ray worker"
# A forked child or a pool's worker, which ends without a word when all is well.
WORKER = "worker"
# A Slurm step is killed whole when it ends, so no run can span two. The last is set for a submitted Ray job's driver.
_PLACE_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "RAY_JOB_CONFIG_JSON_ENV_VAR")

# When this process started or was forked, by the monotonic clock, which all processes of a machine share.
started = time.monotonic()
_is_forked = False


class Root:
    """A job's first Python."""

    def __init__(self, process: str, place: str, group: str, job: str, kind: str, program: str, started: str) -> None:
        self.process, self.kind, self.program, self.started = process, kind, program, started
        # Fingerprints of where it runs, of the processes that it shares a run with, and of KERNELCACHE_JOB.
        self.place, self.group, self.job = place, group, job

    def export(self) -> "Root":
        """Makes it the root of the processes that this one starts."""
        fields = self.process, self.place, self.group, self.job, self.kind, self.program, self.started
        os.environ[VARIABLE] = "/".join(fields)
        return self


def at_start() -> Root | None:
    """Returns the root of a starting process, which may be the process itself, or None if it is no part of a job."""
    if not _is_a_server():
        parent = inherited()
        if _kind() == NOTEBOOK:
            return _become(_fingerprint(processes.this()))
        if parent and parent.job == _job() and parent.process != processes.this():
            return parent
        # A build with no Python above it would make a run of each file.
        if not _is_the_launcher():
            return _become(_scheduled_group() or (parent.group if parent else _fingerprint(processes.this())))
    os.environ.pop(VARIABLE, None)
    return None


def by_now(root: Root, ray_job: str = "", *, is_gone: bool = False) -> Root:
    """Returns the root once more. The program may have named its job, outlived its root, or learnt its Ray job."""
    if ray_job and root.kind == RAY_WORKER and root.process == processes.this():
        return _become(_ray_group(ray_job), root)
    if root.job != _job() or is_gone:
        return _become(root.group, root)
    return root


def inherited() -> Root | None:
    """Returns the living root that this process's variables name."""
    fields = os.environ.get(VARIABLE, "").split("/")
    root = Root(*fields) if len(fields) == 7 else None
    # A scheduler carries the variables of whoever submits a job, who is no part of it.
    return root if root and root.place == _place() and processes.is_alive(root.process) else None


def _become(group: str, former: Root | None = None) -> Root:
    place, program = (former.place, former.program) if former else (_place(), PROGRAM.rpartition("/")[2])
    kind = former.kind if former else _kind()
    if kind != RAY_WORKER and (_is_forked or "--multiprocessing-fork" in sys.orig_argv):
        kind = WORKER
    return Root(processes.this(), place, group, _job(), kind, program, str(started)).export()


def _scheduled_group() -> str:
    """Names the job, within its place, that a scheduler has started this process for. Returns "" if none has."""
    if _kind() == RAY_WORKER:
        return _ray_group(os.environ.get("RAY_JOB_ID", ""))
    # The driver of a submitted job shares the cluster's pod or Slurm step with other jobs.
    if os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR"):
        return ""
    if os.environ.get("SLURM_JOB_ID"):
        return "slurm"
    if os.environ.get("TORCHELASTIC_RUN_ID"):
        # The id is "none" unless it was given, but two launches on a node cannot have one port.
        return _of_variables("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
    return _of_variables("HOSTNAME") if os.environ.get("KUBERNETES_SERVICE_HOST") else ""


def _ray_group(job: str) -> str:
    # Each cluster numbers its jobs from 1, and a node may have several clusters.
    return _fingerprint(os.environ.get("RAY_RAYLET_PID", ""), job)


def _kind() -> str:
    if PROGRAM.startswith("ipykernel"):
        return NOTEBOOK
    return RAY_WORKER if PROGRAM == "default_worker.py" and "RAY_RAYLET_PID" in os.environ else PLAIN


def _is_a_server() -> bool:
    """Whether this program starts jobs, and is none itself."""
    is_jupyter = PROGRAM.startswith("jupyter") and not PROGRAM.endswith(".py")
    return is_jupyter or PROGRAM in ("notebook", "ray", "ray.scripts.scripts", "supervisord")


def _is_the_launcher() -> bool:
    launcher = "integrations/launcher/__main__.py", "kernelcache-cc", "kernelcache.integrations.launcher"
    return PROGRAM.endswith(launcher) or "".join(sys.argv[:1]).endswith(launcher)


def _place() -> str:
    return _fingerprint(processes.namespace(), _of_variables(*_PLACE_VARIABLES))


def _job() -> str:
    return _of_variables("KERNELCACHE_JOB")


def _of_variables(*names: str) -> str:
    return _fingerprint(*(os.environ.get(name, "").strip() for name in names))


def _fingerprint(*texts: str) -> str:
    """Shortens texts to their remainder by a prime. hashlib would take milliseconds to import."""
    return f"{int.from_bytes(os.fsencode(repr(texts))) % (2**64 - 59):x}"


def _start_child() -> None:
    global started, _is_forked
    started, _is_forked = time.monotonic(), True


os.register_at_fork(after_in_child=_start_child)
