"""What a cache says of a miss: an explanation in the log, or in strict mode an error."""

from typing import TYPE_CHECKING

from kernelcache.cache.query import Query
from kernelcache.cache.tiers import Tiers
from kernelcache.entries.entry import KERNEL, MEMO, REBUILT, Entry, Recipe
from kernelcache.entries.index_row import IndexRow
from kernelcache.errors import CacheMissError, DamagedRecord, Uncacheable
from kernelcache.events.event import Event, unshared
from kernelcache.events.miss_causes import STRICT, STRICT_REASON
from kernelcache.events.outcomes import MISS
from kernelcache.storage.local import removals
from kernelcache.support.imports import late
from kernelcache.support.log import inform, printable

if TYPE_CHECKING:
    from kernelcache.entries import explain
    from kernelcache.storage.local import refused_misses
else:
    explain = late("kernelcache.entries.explain")
    refused_misses = late("kernelcache.storage.local.refused_misses")

# Each list gets the message of every strict miss, for an adapter whose library swallows exceptions.
strict_watchers: list[list[str]] = []


def event_of(query: Query, outcome: str, reason: str | Uncacheable = "") -> Event:
    """Makes the event of a claim that has no entry."""
    event = unshared(query.name, query.origin, outcome, reason)
    return event._replace(role=query.role, id=query.key.id, target=query.key.target)


def note_search(tiers: Tiers, query: Query, reason: str, outage: str) -> None:
    """Tells the run where a kernel's miss was looked for, and what stood in the way."""
    if query.role != KERNEL:
        return
    places = [bundle.place for bundle in tiers.bundles]
    tiers.events.note_search(places)
    has_unread_bundle = tiers.local and any(path not in places for path in tiers.settings.bundles)
    unread = "a bundle could not be read" if has_unread_bundle else ""
    if tiers.settings.config_fault:
        unread = "the config file is refused, so no remote or bundle is read"
    if reason or outage or unread:
        tiers.events.note_hindrance(query.key.id, reason, outage, unread)


def check_may_compile(tiers: Tiers, query: Query, reason: str) -> None:
    """In strict mode, reports a kernel's miss and raises CacheMissError."""
    if not tiers.settings.strict or query.role != KERNEL:
        return
    explanation = _explain(tiers, query, reason, widely=True)
    if tiers.folder:
        refused_misses.note(tiers.folder, explanation)
    event = event_of(query, MISS, f"{STRICT_REASON}: {explanation.in_one_line()}")
    tiers.events.emit(event._replace(cause=STRICT))
    advice = explanation.advice() or "Unset KERNELCACHE_STRICT to compile it."
    message = f"{explanation.text()}\n{printable('Searched: ' + ', '.join(_searched(tiers)))}\n{advice}"
    for watcher in strict_watchers:
        watcher.append(message)
    raise CacheMissError(message)


def log_miss(tiers: Tiers, query: Query, reason: str) -> None:
    """Logs, at the info level, how a query differs from the nearest entry."""
    if query.role != MEMO:
        inform(lambda: _explain(tiers, query, reason, widely=False).with_advice())


def _searched(tiers: Tiers) -> list[str]:
    if tiers.settings.disable:
        return ["memory alone, as KERNELCACHE_DISABLE is set"]
    down = {remote.place: f"not a remote, as {remote.trouble}" for remote in tiers.remotes if remote.trouble}
    places = [down.get(tier.place, tier.place) for tier in tiers.all()]
    unread = [f"not {path}, which cannot be read" for path in tiers.settings.bundles if path not in places]
    if tiers.settings.config_fault:
        unread.append(f"no remote or bundle, as {tiers.settings.config_fault}")
    return ["memory", *places, *unread]


def _explain(tiers: Tiers, query: Query, reason: str, *, widely: bool) -> "explain.Explanation":
    labels = {**query.labels, REBUILT: reason} if reason else dict(query.labels)
    wanted = explain.wanted_row(query.key, query.name, labels, query.details, query.origin, query.role)
    near = [(tier, tier.rows_near(wanted, widely=widely)) for tier in tiers.all()]

    def whole(row: IndexRow) -> Entry | None:
        if row is wanted:
            sources = Recipe("", 0, {"texts": list(query.sources())})
            return Entry(query.key, b"", details=query.details, recipe=sources)
        if row.remote:
            return next(each for each in tiers.remotes if each.place == row.remote).describe(row)
        tier = next(tier for tier, rows in near if row in rows)
        try:
            record = tier.get(row.id, use=False, insist=False)
        except DamagedRecord:
            return None
        return record.entry if record else None

    removal = removals.last_before(tiers.folder, wanted.id, wanted.created) if tiers.folder else None
    return explain.explain(wanted, [row for _, rows in near for row in rows], whole, removal)
