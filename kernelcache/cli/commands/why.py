"""why."""

import click

from kernelcache.cli import completion
from kernelcache.cli.formatting import output
from kernelcache.cli.formatting.entry_table import explanation_json
from kernelcache.cli.options import all_option, json_option, open_cache, open_remote, remote_flag
from kernelcache.workflows.explaining.latest_misses import latest_misses
from kernelcache.workflows.explaining.stored import Explainer, readable_bundles

_LATEST = 5


@click.command()
@click.argument("which", metavar="[NAME|ID]", required=False, shell_complete=completion.ids_and_names)
@click.option(
    "-n", "--count", type=click.IntRange(min=1), help=f"How many to explain [default: {_LATEST}, or 1 for a name]."
)
@remote_flag("Also compare with the entries of KERNELCACHE_REMOTE.")
@all_option
@json_option
def why(which: str | None, count: int | None, remote: bool, with_memos: bool, as_json: bool) -> None:
    """Say why a kernel missed.

    It is compared with the nearest earlier entry. With no argument, the latest misses are explained.
    """
    settings, store = open_cache()
    shared = open_remote() if remote else None
    explainer = Explainer(store, readable_bundles(settings.bundles), shared)
    remote_rows = shared.rows() if shared else []
    explanations = latest_misses(
        store,
        which,
        count or (_LATEST if which is None else 1),
        lambda row: explainer.explain(row, remote_rows),
        with_memos=with_memos,
    )
    if as_json:
        output.as_json([explanation_json(each, each.in_one_line()) for each in explanations])
    elif explanations:
        output.lines("\n\n".join(each.with_advice() for each in explanations))
        if settings.remote and not remote and any(each.nearest is None for each in explanations):
            output.note("\n`kernelcache why --remote` also compares with the remote's entries.")
    else:
        output.note(f"No entries in {store.place}.")
