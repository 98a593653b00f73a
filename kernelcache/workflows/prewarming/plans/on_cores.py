"""Runs cells on this machine, several at a time."""

import time
from collections.abc import Callable, Generator, Sequence

from kernelcache.workflows.prewarming.plans.cell_process import CellProcess, not_started
from kernelcache.workflows.prewarming.plans.cells import Order, Outcome

_POLL_SECONDS = 0.05


def run_on_cores(
    orders: Sequence[Order], at_a_time: int, on_start: Callable[[Order], None]
) -> Generator[tuple[int, Outcome], None, None]:
    """Yields each order's index and outcome as it ends. Closing the generator kills the cells that still run."""
    waiting, running = list(range(len(orders))), dict[int, CellProcess]()
    try:
        while waiting or running:
            # Two on one GPU would spoil each other's timings, which are then shared.
            is_gpu_taken = any(orders[index].cell.real_gpu for index in running)
            free = (index for index in waiting if not (is_gpu_taken and orders[index].cell.real_gpu))
            if len(running) < at_a_time and (index := next(free, None)) is not None:
                waiting.remove(index)
                on_start(orders[index])
                try:
                    running[index] = CellProcess(orders[index])
                except OSError as error:
                    yield index, not_started(error)
                continue
            time.sleep(_POLL_SECONDS)
            for index, process in list(running.items()):
                if outcome := process.outcome():
                    running.pop(index).close()
                    yield index, outcome
    finally:
        for process in running.values():
            process.close()
