"""A job's entries, ahead of its run: `pull --job` fetches them, and `push --job` lists them for nodes to fetch."""

import time
from collections.abc import Sequence
from contextlib import suppress

from kernelcache.compilers.machine_kind import gpu_targets, machine_kind
from kernelcache.compilers.targets import capability_of, distinct_gpus, fits, is_cuda
from kernelcache.entries.entry import NEEDS
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import ID
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import Remote
from kernelcache.storage.remote.job_lists import Use

# At a round trip of 150 ms, this fetches 200 entries a second.
PARALLEL_FETCHES = 32


def uses_of(entry_ids: Sequence[str], store: Store) -> list[Use]:
    """Describes entries as used now, followed by those that their recipes need."""
    now, rows = time.time(), {}
    entry_ids = entry_ids[: job_lists.MAX_USES]
    with suppress(StoreFault):
        rows = {row.id: row for entry_id in entry_ids for row in store.rows(entry_id)}
    uses = {each: Use(each, rows[each].bytes if each in rows else 0, now) for each in entry_ids}
    for row in rows.values():
        for needed in filter(ID.fullmatch, row.labels.get(NEEDS, "").split()):
            uses.setdefault(needed, Use(needed, 0, now, is_looked_up=False))
    return list(uses.values())


def ids_to_pull(remote: Remote, job: str, targets: Sequence[str], settings: Settings) -> list[str] | None:
    """Lists what a job's last runs used, within the store's limit, or returns None if it has no list.

    It takes the lists for `targets`, or else for the GPUs that it sees. An init container sees none, and takes all.
    """
    wanted = {target.rstrip("af") if is_cuda(target) else target for target in targets or gpu_targets()}
    lists = [
        each
        for each in job_lists.read_lists(remote, job)
        if not wanted or wanted & set(each.machine.split(",")) or ("sm_*" in wanted and is_cuda(each.machine))
    ]
    return [use.id for use in job_lists.worth_fetching(lists, settings.max_size)] if lists else None


def list_as_used(remote: Remote, job: str, rows: Sequence[IndexRow], store: Store) -> list[str]:
    """Adds entries to a job's lists, one for each GPU that they are built for. Returns those kinds of machine."""
    by_machine = {
        f"sm_{capability_of(gpu)}": [row for row in rows if not _is_gpu(row.target) or fits(row.target, gpu)]
        for gpu in distinct_gpus(sorted(row.target for row in rows if _is_gpu(row.target)))
    }
    by_machine = by_machine or {machine_kind(gpu_targets()): list(rows)}
    for machine, its_rows in by_machine.items():
        uses = uses_of([row.id for row in sorted(its_rows, key=lambda row: row.created)], store)
        job_lists.add_uses(remote, job, machine, uses, since=time.time())
        remote.mark_used([use.id for use in uses])
    return list(by_machine)


def _is_gpu(target: str) -> bool:
    """Whether a target is a GPU's. An entry that came through kc.Cache can have any text there."""
    return is_cuda(target) and target.removeprefix("sm_").rstrip("af").isdecimal()
