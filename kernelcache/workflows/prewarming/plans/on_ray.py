"""Runs cells as tasks on a Ray cluster. Ray places them, and starts again those of a worker that is lost."""

import logging
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import redirect_stdout
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from kernelcache.errors import KernelCacheError
from kernelcache.support.imports import import_now
from kernelcache.support.limits import cause_of
from kernelcache.support.threads import in_background
from kernelcache.support.units import Secret, counted, format_seconds
from kernelcache.workflows.prewarming.plans.cells import FAILED, Cell, Order, Outcome, encoded
from kernelcache.workflows.prewarming.plans.plan import Plan
from kernelcache.workflows.prewarming.plans.ray_task import digest_of, run_task
from kernelcache.workflows.prewarming.plans.versions import versions_here

WAIT_SECONDS = 60.0
_RETRIES = 3
_POLL_SECONDS = 1.0
_SCRIPT_ENDINGS = (".py", ".sh")


class Cluster(NamedTuple):
    """A Ray cluster, and how it is to be used."""

    address: str
    # How long it gets to answer, and to bring up a node that can run a cell.
    wait: float = WAIT_SECONDS
    # Whether the plan's folder is sent to the workers. Otherwise they have it at the same path.
    uploads: bool = False


def run_on_ray(
    plan: Plan, orders: Sequence[Order], cluster: Cluster, say: Callable[[str], None]
) -> Generator[tuple[int, Outcome], None, None]:
    """Yields each order's index and outcome as it ends. Closing the generator ends the tasks that still run."""
    try:
        ray = import_now("ray")
    except ImportError:
        raise KernelCacheError("--ray needs Ray; install kernelcache's ray extra, kernelcache[ray]") from None
    _connect(ray, cluster, plan.folder)
    try:
        # Ray prints its news of lost workers, which must not get among the results.
        with redirect_stdout(sys.stderr):
            yield from _Tasks(ray, plan, orders, cluster, say).outcomes()
    except ray.exceptions.RayError as error:
        raise KernelCacheError(f"the Ray cluster at {cluster.address} has failed: {_last_line(error)}") from None
    finally:
        # Ray ends the workers of a driver that has left, and each takes its cell with it.
        ray.shutdown()


def _connect(ray: Any, cluster: Cluster, folder: str) -> None:
    """Joins the cluster, or raises KernelCacheError. Left to itself, Ray would try a dead address for many minutes."""
    failure = f"the Ray cluster at {cluster.address} cannot be used"
    if place := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:([0-9]{1,5})", cluster.address):
        try:
            socket.create_connection((place[1], int(place[2])), cluster.wait).close()
        except (OSError, OverflowError, UnicodeError) as error:
            raise KernelCacheError(f"{failure}: {cause_of(error)}") from None
    runtime_env = {"working_dir": folder, "excludes": ["*.kcb"]} if cluster.uploads else None
    faults: SimpleQueue[str] = SimpleQueue()

    def join() -> None:
        try:
            ray.init(cluster.address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
            faults.put("")
        # Ray raises errors of many kinds here.
        except Exception as error:
            faults.put(" ".join(str(error).split())[:1000] or type(error).__name__)

    if not in_background(join, "ray"):
        join()
    try:
        fault = faults.get(timeout=cluster.wait)
    except Empty:
        fault = f"it has not answered in {format_seconds(cluster.wait)}; --ray-wait sets that time"
    if fault:
        raise KernelCacheError(f"{failure}: {fault}")


class _Tasks:
    """One task for each cell. The cell of a node that is refused is submitted again, for any other node."""

    def __init__(
        self, ray: Any, plan: Plan, orders: Sequence[Order], cluster: Cluster, say: Callable[[str], None]
    ) -> None:
        self._ray, self._plan, self._orders, self._cluster, self._say = ray, plan, orders, cluster, say
        self._function = ray.remote(run_task)
        self._versions = versions_here()
        self._resources = ray.cluster_resources()
        # The index of each task's order, and since when no node could have run it.
        self._pending: dict[Any, int] = {}
        self._unplaceable: dict[Any, float] = {}
        # Why each node is refused for a job, by the job and the node's id.
        self._refused: dict[str, dict[str, str]] = {order.cell.job: {} for order in orders}
        self._said: set[str] = set()

    def outcomes(self) -> Generator[tuple[int, Outcome], None, None]:
        for index in range(len(self._orders)):
            self._submit(index)
        while self._pending:
            for task in self._ray.wait(list(self._pending), timeout=_POLL_SECONDS)[0]:
                index = self._pending.pop(task)
                if outcome := self._outcome_of(task, self._orders[index].cell):
                    yield index, outcome
                else:
                    self._submit(index)
            nodes = [node for node in self._ray.nodes() if node["Alive"]]
            for task, index in list(self._pending.items()):
                if cause := self._why_hopeless(task, self._orders[index].cell, nodes):
                    self._ray.cancel(task)
                    del self._pending[task]
                    yield index, Outcome(FAILED, cause)

    def _submit(self, index: int) -> None:
        order = self._orders[index]
        cell, refused = order.cell, self._refused[order.cell.job]
        needs = self._needs_of(cell)
        task = self._function.options(
            name=f"kernelcache: {cell.title}",
            num_cpus=needs.pop("CPU"),
            num_gpus=needs.pop("GPU", 0),
            resources=needs,
            max_retries=_RETRIES,
            **({"label_selector": {"ray.io/node-id": f"!in({','.join(refused)})"}} if refused else {}),
        )
        paths = [os.path.basename(self._plan.path), *(word for word in cell.command if word.endswith(_SCRIPT_ENDINGS))]
        scripts = {path: digest for path in paths if (digest := digest_of(os.path.join(order.folder, path)))}
        order = order._replace(folder="" if self._cluster.uploads else order.folder)
        self._pending[task.remote(self._versions, scripts, Secret(encoded(order)))] = index

    def _needs_of(self, cell: Cell) -> dict[str, float]:
        """Returns the resources of a cell's task. A real GPU is of the target's model, where Ray knows the models."""
        if not cell.real_gpu:
            return {"CPU": 1}
        words = re.split(r"[ _-]", f"{cell.gpu.name} {cell.gpu.profile.name if cell.gpu.profile else ''}".upper())
        models = [name for word in words if (name := f"accelerator_type:{word}") in self._resources]
        # That share is how Ray's own `accelerator_type` asks.
        return {"CPU": 1, "GPU": cell.gpus} | dict.fromkeys(models[:1], 0.001)

    def _outcome_of(self, task: Any, cell: Cell) -> Outcome | None:
        """Returns None if its node is refused."""
        errors = self._ray.exceptions
        try:
            answer = self._ray.get(task)
        except (errors.WorkerCrashedError, errors.NodeDiedError):
            return Outcome(FAILED, f"its worker was lost, in each of {_RETRIES + 1} tries")
        except errors.RayError as error:
            return Outcome(FAILED, f"its task failed: {_last_line(error)}")
        if why := answer.get("refused"):
            cause = f"the worker {answer['host']} (node {answer['node'][:8]}) is refused: {why}"
            self._refused[cell.job][answer["node"]] = cause
            self._say_once(cause)
            return None
        outcome: Outcome = answer["outcome"]
        return outcome

    def _why_hopeless(self, task: Any, cell: Cell, nodes: list[dict[str, Any]]) -> str:
        """Says why a task is given up, or returns "". Ray would keep one that no node can run waiting for ever."""
        needs, refused = self._needs_of(cell), self._refused[cell.job]
        able = [
            node["NodeID"] for node in nodes if all(node["Resources"].get(name, 0) >= needs[name] for name in needs)
        ]
        if not all(node in refused for node in able):
            self._unplaceable.pop(task, None)
            return ""
        if able:
            return refused[able[0]]
        wanted = f"a CPU and {counted(cell.gpus, 'GPU')}" if cell.real_gpu else "a CPU"
        wait = format_seconds(self._cluster.wait)
        self._say_once(f"no node has {wanted} for {cell.title}; waiting {wait} for one")
        if time.monotonic() - self._unplaceable.setdefault(task, time.monotonic()) < self._cluster.wait:
            return ""
        return f"no node has had {wanted} for {wait}; --ray-wait gives an autoscaler longer"

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def _last_line(error: BaseException) -> str:
    """Ray's errors start with a worker's traceback."""
    return str(error).strip().rpartition("\n")[2][:500] or type(error).__name__
