"""migrate."""

import click

from kernelcache.cli.commands.sharing import report_copies
from kernelcache.cli.formatting import output
from kernelcache.cli.options import open_cache, open_remote, remote_option
from kernelcache.workflows.sharing import remote_migration


@click.command()
@remote_option("Move the entries of a remote")
def migrate(remote: str | None) -> None:
    """Move the entries of kernelcache 0.2 to where jobs find them.

    A remote needs this once, and `doctor` says when. A store migrates by itself, whenever it is opened.
    """
    settings, store = open_cache()
    if remote is not None:
        opened = open_remote(remote)
        moved = remote_migration.migrate(opened, settings, store.folder.scratch)
        report_copies(moved, lambda amount: f"Moved {amount} of kernelcache 0.2 in {opened.place}", verb="moved")
    elif store.unmoved_because:
        raise click.ClickException(f"the entries of kernelcache 0.2 cannot be moved: {store.unmoved_because}")
    else:
        output.line(f"The store in {store.place} has nothing left to move. For a remote, add --remote.")
