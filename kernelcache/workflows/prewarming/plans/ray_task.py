"""What a Ray worker does with one cell."""

import os
import time
from contextlib import closing, suppress
from typing import Any

import xxhash

from kernelcache.support.files import read_file
from kernelcache.support.imports import import_now
from kernelcache.support.units import Secret
from kernelcache.workflows.prewarming.plans.cell_process import CellProcess, not_started
from kernelcache.workflows.prewarming.plans.cells import Order, decoded
from kernelcache.workflows.prewarming.plans.versions import differences, versions_here, with_own_python

_POLL_SECONDS = 0.1
_MAX_SCRIPT_BYTES = 64 << 20


def run_task(versions: dict[str, str], scripts: dict[str, str], secret_order: Secret) -> dict[str, Any]:
    """Runs a cell, and returns its `outcome`, or else why this `node` is `refused`.

    The order is an argument, as Ray logs a task's variables and shows them in its dashboard.
    """
    ray = import_now("ray")
    node = {"node": ray.get_runtime_context().get_node_id(), "host": os.uname().nodename}
    # First, since another version of kernelcache may not be able to read the order.
    if found := differences(versions_here(), versions):
        return node | {"refused": f"its entries would never hit, as {'; '.join(found)}"}
    order = decoded(secret_order.value, Order)
    way_out = (
        "--upload sends the plan's folder"
        if order.folder
        else "Ray sends only the plan's folder, less what git ignores"
    )
    # Ray starts a worker in the folder that was uploaded.
    order = order._replace(folder=order.folder or os.getcwd())
    for name, digest in scripts.items():
        if (here := digest_of(path := os.path.join(order.folder, name))) != digest:
            return node | {"refused": f"{path} is {'different' if here else 'missing'} there; {way_out}"}
    try:
        with closing(CellProcess(order, with_own_python(os.environ))) as process:
            while not (outcome := process.outcome()):
                time.sleep(_POLL_SECONDS)
    except OSError as error:
        outcome = not_started(error)
    return node | {"outcome": outcome}


def digest_of(path: str) -> str:
    """Returns the digest of a script, or "" if it cannot be read."""
    with suppress(OSError):
        return xxhash.xxh3_128_hexdigest(read_file(os.path.realpath(path), _MAX_SCRIPT_BYTES))
    return ""
