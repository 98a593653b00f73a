"""Builds or checks a plan's cells, here or on Ray, and tells of their progress."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from kernelcache.support.locks import Flag
from kernelcache.support.threads import in_background, usable_cores
from kernelcache.support.units import counted, format_seconds
from kernelcache.workflows.prewarming.plans.cells import BUILT, FAILED, Cell, Order, Outcome
from kernelcache.workflows.prewarming.plans.destination import Destination, Written
from kernelcache.workflows.prewarming.plans.on_cores import run_on_cores
from kernelcache.workflows.prewarming.plans.on_ray import Cluster, run_on_ray
from kernelcache.workflows.prewarming.plans.plan import Plan
from kernelcache.workflows.run.scratch import scratch_folder

_REMINDER_SECONDS = 60.0
_CELLS_NAMED = 3


class Results(NamedTuple):
    """What became of each cell, in the plan's order."""

    cells: list[tuple[Cell, Outcome]]
    # None if no bundle was written.
    bundled: Written | None


def run_plan(
    plan: Plan, destination: Destination, cluster: Cluster | None, at_a_time: int | None, say: Callable[[str], None]
) -> Results:
    """Runs every cell, and carries on past one that fails. `say` gets each line of progress."""
    outcomes, has_ended = dict[int, Outcome](), Flag()

    def remind() -> None:
        started = time.monotonic()
        while not has_ended.wait(_REMINDER_SECONDS):
            left = [cell.title for index, cell in enumerate(plan.cells) if index not in outcomes]
            names = ", ".join([*left[:_CELLS_NAMED], "..."] if left[_CELLS_NAMED:] else left)
            say(f"after {format_seconds(time.monotonic() - started)}, {counted(len(left), 'cell')} to go: {names}")

    def announce(order: Order) -> None:
        say(f"{order.cell.title}: started")

    with scratch_folder() as scratch:
        orders = [
            destination.order_for(cell, plan.folder, os.path.join(scratch, f"{index}.kcb"))
            for index, cell in enumerate(plan.cells)
        ]
        if cluster:
            say(f"sending {counted(len(orders), 'cell')} to Ray at {cluster.address}")
            ending = run_on_ray(plan, orders, cluster, say)
        else:
            ending = run_on_cores(orders, at_a_time or usable_cores(), announce)
        try:
            in_background(remind, "progress")
            with closing(ending):
                for index, outcome in ending:
                    if cause := destination.why_not_arrived(outcome.ids):
                        outcome.state, outcome.cause, outcome.ids = FAILED, outcome.cause or cause, ()
                    outcomes[index] = outcome
                    took = f" ({format_seconds(outcome.seconds)})" if outcome.seconds else ""
                    say(f"[{len(outcomes)}/{len(orders)}] {plan.cells[index].title}: {in_short(outcome)}{took}")
        finally:
            has_ended.set()
        bundled = destination.write([(orders[index], outcome.ids) for index, outcome in outcomes.items()])
    return Results([(cell, outcomes[index]) for index, cell in enumerate(plan.cells)], bundled)


def in_short(outcome: Outcome) -> str:
    """Says what became of a cell, such as "built 12, 1 left out"."""
    text = f"{BUILT} {outcome.compiled:,}" if outcome.state == BUILT else outcome.state
    return f"{text}, {len(outcome.left_out):,} left out" if outcome.left_out and outcome.is_sound else text
