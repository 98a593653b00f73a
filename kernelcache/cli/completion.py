"""Completes ids and names in a shell. A fault completes nothing, since it would be printed into the user's line."""

import re
from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import short_ids, shown
from kernelcache.errors import KernelCacheError
from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import Folder, choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.storage.local.opening import store_in
from kernelcache.support.log import printable

# A shell puts a completion into the command line as it is, so any other name is not offered.
_PLAIN_WORD = re.compile(r"\w[\w.+-]*", re.ASCII)


def ids(context: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    """Completes an entry's id."""
    return _ids(_rows(context), start)


def ids_and_names(context: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    """Completes an entry's id or name."""
    rows = _rows(context)
    names = {row.name for row in shown(rows) if row.name.startswith(start)}
    return [*_ids(rows, start), *map(CompletionItem, sorted(filter(_PLAIN_WORD.fullmatch, names)))]


def run_ids(context: click.Context, _: click.Parameter, start: str) -> list[CompletionItem]:
    """Completes a run's id."""
    with suppress(KernelCacheError, OSError):
        runs = [each for each in RunLog(_folder(context)).summaries() if _PLAIN_WORD.fullmatch(each.id)]
        return [CompletionItem(each.id[:8], help=printable(each.job)) for each in runs if each.id.startswith(start)]
    return []


def _ids(rows: list[IndexRow], start: str) -> list[CompletionItem]:
    short, start = short_ids([row.id for row in rows]), start.lower()
    return [
        CompletionItem(short[row.id] if short[row.id].startswith(start) else row.id, help=printable(row.name))
        for row in shown(rows)
        if short[row.id].startswith(start) or row.id.startswith(start)
    ]


def _rows(context: click.Context) -> list[IndexRow]:
    with suppress(KernelCacheError, OSError):
        bundles = context.params.get("bundles")
        return list((BundleSet(bundles) if bundles else store_in(_folder(context))).rows())
    return []


def _folder(context: click.Context) -> Folder:
    return choose_folder(read_settings(directory=context.meta.get("directory")).directory)
