"""What became of a plan: a table of job by target, and the cause of each failure."""

from collections import Counter
from typing import Any

from kernelcache.cli.formatting import output
from kernelcache.support.masking import masked
from kernelcache.support.units import counted
from kernelcache.workflows.prewarming.plans.cells import BUILT, COLD, FAILED, WARM
from kernelcache.workflows.prewarming.plans.driver import Results, in_short

_LEFT_OUT_SHOWN = 5


def print_results(results: Results, bundle: str | None) -> None:
    """Prints the details first, so that a log ends with the table and the causes."""
    for warning in dict.fromkeys(line for _, outcome in results.cells for line in outcome.warnings):
        output.line(masked(warning))
    for cell, outcome in results.cells:
        if outcome.is_sound:
            for text in outcome.left_out[:_LEFT_OUT_SHOWN]:
                output.line(f"Left out of {cell.title}: {text}")
            if more := outcome.left_out[_LEFT_OUT_SHOWN:]:
                output.line(f"Left out of {cell.title}: {len(more):,} more, which --json lists")
        elif outcome.output:
            output.line(f"The output of {cell.title} ends with:")
            output.lines(outcome.output, "  | ")
    texts = {(cell.job, cell.gpu.name): in_short(outcome) for cell, outcome in results.cells}
    jobs, targets = (list(dict.fromkeys(names)) for names in zip(*texts))
    output.line()
    output.table(["JOB", *targets], [[job, *(texts.get((job, each), "-") for each in targets)] for job in jobs])
    output.line()
    for cell, outcome in results.cells:
        if not outcome.is_sound:
            first, _, rest = outcome.cause.partition("\n")
            output.line(f"{outcome.state.capitalize()}: {cell.title}: {first}")
            output.lines(rest, "  | ")
    states = Counter(outcome.state for _, outcome in results.cells)
    counts = ", ".join(f"{states[state]:,} {state}" for state in (BUILT, WARM, COLD, FAILED) if states[state])
    written = ""
    if bundled := results.bundled:
        revoked = f", and without {bundled.revoked:,} revoked" if bundled.revoked else ""
        written = f" Wrote {bundle}, with {counted(bundled.entries, 'entry')}{revoked}."
    output.line(f"{counted(len(results.cells), 'cell')}: {counts}.{written}")


def to_json(results: Results, bundle: str | None) -> dict[str, Any]:
    """Returns the results as JSON's types. They hold no command and no variable."""
    fields = ("state", "cause", "compiled", "left_out", "warnings", "seconds", "host", "output")
    cells = [
        {"job": cell.job, "target": cell.gpu.name} | {name: getattr(outcome, name) for name in fields}
        for cell, outcome in results.cells
    ]
    return {"cells": cells, "bundle": None if results.bundled is None else bundle}
