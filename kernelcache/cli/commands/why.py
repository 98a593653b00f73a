"""why."""

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import explanation_json
from kernelcache.cli.options import all_option, json_option, open_cache, open_remote, remote_flag
from kernelcache.entries.selection import NoSuchEntry, shown
from kernelcache.workflows.explaining.latest_misses import latest_among, latest_misses
from kernelcache.workflows.explaining.past_misses import PastMisses

_LATEST = 5


@click.command()
@click.argument("which", metavar="[NAME|ID]", required=False, shell_complete=completion.ids_and_names)
@click.option(
    "-n", "--count", type=click.IntRange(min=1), help=f"How many to explain [default: {_LATEST}, or 1 for each name]."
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
    past = PastMisses(store, settings, shared)
    count = count or (_LATEST if which is None else None)
    try:
        explanations = latest_misses(store, which, count, past.explain, with_memos=with_memos)
    except NoSuchEntry:
        if not shared:
            raise
        explanations = []
    if shared and not explanations:
        explanations = list(map(past.explain, latest_among(shown(past.remote_rows, with_memos), which, count)))
    if as_json:
        output.as_json([explanation_json(each, each.in_one_line()) for each in explanations])
    elif explanations:
        output.lines("\n\n".join(each.with_advice() for each in explanations))
        if settings.remote and not remote and any(each.nearest is None for each in explanations):
            output.note("\n`kernelcache why --remote` also reads the remote's runs and entries.")
    else:
        output.note(f"No entries in {store.place}.")
