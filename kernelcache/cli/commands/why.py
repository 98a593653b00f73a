"""why."""

from functools import cache

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import explanation_json
from kernelcache.cli.options import all_option, json_option, open_cache, open_remote, remote_flag
from kernelcache.entries.explain import Explanation
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import NoSuchEntry, shown
from kernelcache.events.miss_causes import FIRST_RUN
from kernelcache.events.report import ReportedEvent, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.workflows.explaining.latest_misses import latest_among, latest_misses
from kernelcache.workflows.explaining.reported import miss_of
from kernelcache.workflows.explaining.stored import Explainer, readable_bundles
from kernelcache.workflows.sharing.shared_runs import MAX_RUNS, SharedRuns

_LATEST = 5


@click.command()
@click.argument("which", metavar="[NAME|ID]", required=False, shell_complete=completion.ids_and_names)
@click.option(
    "-n", "--count", type=click.IntRange(min=1), help=f"How many to explain [default: {_LATEST}, or 1 for a name]."
)
@remote_flag("Also read the runs and the entries of KERNELCACHE_REMOTE.")
@all_option
@json_option
def why(which: str | None, count: int | None, remote: bool, with_memos: bool, as_json: bool) -> None:
    """Say why a kernel missed.

    It gives the cause that its run found. One that missed outside a run is compared with the nearest earlier entry.
    With no argument, the latest misses are explained.
    """
    settings, store = open_cache()
    shared = open_remote() if remote else None
    explainer = Explainer(store, readable_bundles(settings.bundles), shared)
    sources: list[RunLog | SharedRuns] = [RunLog(store.folder), *([SharedRuns(shared.client)] if shared else [])]
    runs_in = cache(lambda source: source.summaries(None, MAX_RUNS))
    remote_rows = cache(lambda: shared.rows() if shared else [])

    def report_of(row: IndexRow) -> tuple[RunReport, ReportedEvent] | None:
        return next(filter(None, (miss_of(row, runs_in(source), source.whole) for source in sources)), None)

    def explain(row: IndexRow, refusal: Explanation | None) -> Explanation:
        if (found := report_of(row)) is None:
            return refusal or explainer.explain(row, remote_rows())
        reported = explainer.as_reported(row, *found)
        if found[1].cause == FIRST_RUN and (compared := explainer.explain(row)).nearest:
            other = report_of(compared.nearest)
            # It is no other job's if this very run compiled it, or if none did, as when the job ran without `run`.
            if other is None or other[0].id == found[0].id:
                return compared._replace(reported=reported.reported, run=reported.run)
        return reported

    count = count or (_LATEST if which is None else 1)
    try:
        explanations = latest_misses(store, which, count, explain, with_memos=with_memos)
    except NoSuchEntry:
        if not shared:
            raise
        explanations = []
    if shared and not explanations:
        explanations = [explain(row, None) for row in latest_among(shown(remote_rows(), with_memos), which, count)]
    if as_json:
        output.as_json([explanation_json(each, each.in_one_line()) for each in explanations])
    elif explanations:
        output.lines("\n\n".join(each.with_advice() for each in explanations))
        if settings.remote and not remote and any(each.nearest is None for each in explanations):
            output.note("\n`kernelcache why --remote` also reads the remote's runs and entries.")
    else:
        output.note(f"No entries in {store.place}.")
