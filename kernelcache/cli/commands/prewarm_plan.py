"""What `prewarm --plan` does once its options are parsed."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.plan_table import print_results, to_json
from kernelcache.cli.options import open_cache
from kernelcache.errors import ArgumentError
from kernelcache.support import interrupts
from kernelcache.support.units import counted
from kernelcache.workflows.prewarming.plans.destination import Destination
from kernelcache.workflows.prewarming.plans.driver import run_plan
from kernelcache.workflows.prewarming.plans.on_ray import WAIT_SECONDS, Cluster
from kernelcache.workflows.prewarming.plans.plan import parse_shard, read_plan


class PlanOptions(NamedTuple):
    """The options that only a plan has."""

    shard: str | None
    ray: str | None
    ray_wait: float | None
    upload: bool
    check: bool
    as_json: bool


class _Terminated(BaseException):
    """Unwinds after SIGTERM, as KeyboardInterrupt does after Ctrl-C."""


def prewarm_plan(
    path: str, options: PlanOptions, bundle: str | None, jobs: int | None, time_limit: float | None, require_warm: bool
) -> None:
    """Builds or checks a plan, prints the results, and exits with 1 unless every cell is sound."""
    cluster = _cluster_of(options, jobs)
    plan = whole = read_plan(path, time_limit)
    if options.shard is not None:
        plan = whole.shard(*parse_shard(options.shard))
    settings, store = open_cache()
    # A cache folder on the network is a remote, and no cell uses the cache folder.
    settings = settings._replace(remote=settings.remote or store.folder.network)
    destination = Destination(settings, bundle, is_a_check=options.check, is_on_ray=bool(cluster))
    if not plan.cells:
        _say(f"shard {options.shard} has nothing to do, as the plan has {counted(len(whole.cells), 'cell')}")
    with _unwinding_at_sigterm():
        results = run_plan(plan, destination, cluster, jobs, _say)
    if options.as_json:
        output.as_json(to_json(results, bundle))
    elif results.cells:
        print_results(results, bundle)
    if not all(outcome.is_sound for _, outcome in results.cells):
        sys.exit(1)
    if require_warm and (left_out := sum(len(outcome.left_out) for _, outcome in results.cells)):
        output.line(f"--require-warm fails: {left_out:,} left out.", err=True)
        sys.exit(1)


def _cluster_of(options: PlanOptions, jobs: int | None) -> Cluster | None:
    if options.ray is None:
        if options.upload or options.ray_wait is not None:
            raise ArgumentError("--upload and --ray-wait go with --ray")
        return None
    if options.shard is not None or jobs:
        raise ArgumentError("Ray deals the cells out itself, so --ray goes with neither --shard nor --jobs")
    # With no address, Ray would start a cluster of its own.
    if options.ray.lower() in ("", "local") or options.ray.lower().startswith("http"):
        raise ArgumentError("--ray takes the address of a running cluster: HOST:6379, ray://HOST:10001 or auto")
    if options.ray_wait is not None and not 0 < options.ray_wait <= 86_400:
        raise ArgumentError("--ray-wait takes a time above 0, and up to a day")
    address = "auto" if options.ray.lower() == "auto" else options.ray
    return Cluster(address, options.ray_wait or WAIT_SECONDS, options.upload)


def _say(text: str) -> None:
    output.line(f"kernelcache: {text}", err=True)


@contextmanager
def _unwinding_at_sigterm() -> Iterator[None]:
    """Has the cells ended before this process is. After any other death they end by themselves, a moment later."""

    def unwind(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise _Terminated

    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    try:
        signal.signal(signal.SIGTERM, unwind)
        yield
    except _Terminated:
        interrupts.die_of(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
