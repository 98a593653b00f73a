"""Gives each kernel that a job compiled a reason. It runs once the job has ended, so the job pays nothing for it."""

import time
from collections.abc import Collection
from contextlib import suppress

from kernelcache.entries.explain import Explanation
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID
from kernelcache.entries.nearest import is_same_kernel
from kernelcache.events.journal_reader import JournalReader
from kernelcache.events.report import ReportedEvent
from kernelcache.settings.folder import Folder
from kernelcache.storage.local import removals
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Listed, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.support.threads import side_by_side
from kernelcache.workflows.explaining.stored import Explainer, readable_bundles

# The CPU time that all of it may take: this much, or else this share of the time that the compiles took.
_MIN_SECONDS, _SHARE = 3.0, 0.05
# How many of a remote's headers are read.
_REMOTE_ROWS = 500
_NOT_STORED = "it is not in the store: that is turned off or cannot be written, or it has been removed since"


def reasons_for(
    misses: list[ReportedEvent],
    journal: JournalReader,
    used_before: list[str],
    breakers: list[CircuitBreaker],
    started: float,
) -> dict[str, str]:
    """Returns one-line reasons by the entries' ids. The costliest misses come first, as time may run out.

    `used_before` are the entries of the remote that the job's last runs used, and `started` is this run's start.
    """
    own_ids = dict.fromkeys(event.id for event in sorted(misses, key=lambda event: -event.seconds))
    deadline = time.process_time() + max(_MIN_SECONDS, _SHARE * sum(event.seconds for event in misses))
    bundles = readable_bundles(journal.bundles)
    stores = [(store := store_in(folder), Explainer(store, bundles)) for folder in journal.folders]
    reasons: dict[str, str] = {}
    unexplained: list[tuple[Explainer, IndexRow]] = []
    for entry_id in own_ids:
        if time.process_time() > deadline:
            break
        reasons[entry_id] = _NOT_STORED
        for store, explainer in stores:
            with suppress(StoreFault):
                if row := next(store.rows(entry_id), None):
                    explanation = explainer.explain(row, own_ids=own_ids)
                    reasons[entry_id] = explanation.in_one_line()
                    if not _names_the_cause(explanation, own_ids):
                        unexplained.append((explainer, row))
                elif reasons[entry_id] == _NOT_STORED:
                    reasons[entry_id] = _why_gone(store.folder, entry_id, started)
    # On a fresh node, the entries that the job used to hit are only in the remote.
    dropped = [entry_id for entry_id in used_before if entry_id not in journal.used_ids]
    if unexplained and (shared := _remote_rows([row for _, row in unexplained], dropped, journal.used_ids, breakers)):
        for explainer, row in unexplained:
            with suppress(StoreFault):
                if time.process_time() < deadline:
                    reasons[row.id] = explainer.explain(row, shared, own_ids).in_one_line()
    return reasons


def _why_gone(folder: Folder, entry_id: str, started: float) -> str:
    """Explains a miss whose entry did not last to the end of its run."""
    latest, earlier = (removals.last_before(folder, entry_id, moment) for moment in (time.time(), started))
    if not (latest and latest.is_eviction):
        return _NOT_STORED
    when = "before this run, and again in it" if earlier and earlier.is_eviction else "in this very run"
    return f"it was evicted {when}: the job's kernels outgrow KERNELCACHE_MAX_SIZE"


def _names_the_cause(explanation: Explanation, own_ids: Collection[str]) -> bool:
    nearest, wanted = explanation.nearest, explanation.wanted
    if nearest is None:
        return explanation.removal is not None
    return nearest.id not in own_ids and nearest.target == wanted.target and is_same_kernel(nearest, wanted)


def _remote_rows(
    misses: list[IndexRow], dropped: list[str], used_ids: Collection[str], breakers: list[CircuitBreaker]
) -> list[IndexRow]:
    """Reads as many of the remotes' headers as come within two timeouts, the likeliest first.

    Those are the entries that the job has `dropped` since its last runs. Only without any is a remote listed.
    """
    rows: list[IndexRow] = []
    names, kernels = {row.name for row in misses}, {row.id[:HALF_ID] for row in misses}

    def gather(remote: Remote) -> None:
        listed = [Listed(entry_id, 1, 0.0) for entry_id in dropped] or list(remote.entries_like(misses).values())
        listed = [each for each in listed if each.id not in used_ids]
        if all(each.index_row is not None for each in listed):
            rows.extend(row for row in map(remote.row, listed) if row.name in names or row.id[:HALF_ID] in kernels)
            return
        listed.sort(key=lambda each: (each.id[:HALF_ID] not in kernels, -each.time))
        side_by_side(lambda each: rows.append(remote.row(each)), listed[:_REMOTE_ROWS], REQUESTS_AT_ONCE)

    for breaker in breakers:
        with suppress(RemoteFault):
            if not breaker.is_down():
                breaker.in_time(gather, at_most=2 * breaker.timeout)
    return rows.copy()
