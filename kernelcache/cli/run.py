"""run."""

import os
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

import click

from kernelcache.cli.options import FILE, open_cache
from kernelcache.entries.entry import MEMO
from kernelcache.entries.record import Record
from kernelcache.errors import BundleError, RefusedRecord
from kernelcache.events.bypasses import Bypass
from kernelcache.events.counters import Stats
from kernelcache.storage.bundle import Bundle, check_destination, write_bundle
from kernelcache.support.log import printable
from kernelcache.support.units import Secret, counted, format_seconds
from kernelcache.workflows.command import CannotStart, run_command

_REASONS_SHOWN = 10
_NAMES_SHOWN = 5


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--record", type=FILE, help="Write every kernel that it used to this bundle, for prewarm --from.")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(record: str | None, command: tuple[str, ...]) -> None:
    """Run a command, with the kernels of torch.compile, Triton and CuPy cached in it and in its Python children."""
    if record:
        check_destination(record)
    settings = open_cache().settings
    try:
        finished = run_command(command, settings.directory, record=bool(record))
    except CannotStart as error:
        click.echo(printable(f"kernelcache: {error}"), err=True)
        sys.exit(error.status)
    status, counts, records, recording_fault, bypasses = finished
    summary = _summary(counts)
    if recording_fault:
        summary += printable(f", but {recording_fault}")
        status = status or 1
    elif record:
        summary += f", {_save(record, records, settings.signing_key, complete=status == 0)}"
    with suppress(OSError):
        click.echo("\n".join([*_not_cached(bypasses), summary]), err=True)
    if status < 0:
        # Ends the same way, without a core file of its own over the command's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _save(path: str, records: list[Record], signing_key: Secret | None, *, complete: bool) -> str:
    """Writes a recording. It takes a GPU to make again, so a run that fails or uses no kernel takes nothing from it."""
    if all(each.entry.role == MEMO for each in records):
        return "nothing recorded"
    by_id = {each.entry.id: each for each in records}
    if not complete:
        try:
            by_id = {each.entry.id: each for each in Bundle(path, signing_key).records()} | by_id
        except BundleError as error:
            if isinstance(error.__cause__, RefusedRecord):
                return printable(f"nothing recorded, as the run failed and {error}")
    count = write_bundle(path, [by_id[entry_id] for entry_id in sorted(by_id)], signing_key)
    return f"{counted(count, 'entry')} recorded" + ("" if complete else " (the run failed, so some may be missing)")


def _not_cached(bypasses: Sequence[Bypass]) -> list[str]:
    """Writes a line for each reason for a bypass, with the kernels that it held for."""
    names: dict[tuple[str, str], list[str]] = {}
    for name, origin, reason in bypasses:
        names.setdefault((origin, reason), []).append(name or "a kernel")
    lines = []
    for (origin, reason), all_names in list(names.items())[:_REASONS_SHOWN]:
        more = f" and {len(all_names) - _NAMES_SHOWN:,} more" if len(all_names) > _NAMES_SHOWN else ""
        lines.append(f"{', '.join(all_names[:_NAMES_SHOWN])}{more}{f' ({origin})' if origin else ''}: {reason}")
    if len(names) > _REASONS_SHOWN:
        lines.append(
            f"others, for {counted(len(names) - _REASONS_SHOWN, 'more reason')}; KERNELCACHE_LOG=info names all"
        )
    return [printable(f"kernelcache: not cached: {line}") for line in lines]


def _summary(counts: Stats) -> str:
    """Writes the last line. Memory hits are left out, as every hot call is one."""
    parts = [counted(counts.disk_hits + counts.bundle_hits + counts.remote_hits, "hit"), counted(counts.misses, "miss")]
    if counts.bypassed:
        parts.append(f"{counts.bypassed:,} bypassed")
    if counts.errors:
        parts.append(counted(counts.errors, "error"))
    return f"kernelcache: {', '.join(parts)}, {format_seconds(counts.saved_seconds)} saved"
