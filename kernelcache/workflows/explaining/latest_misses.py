"""Finds the misses that `why` is asked about: entries of the store, and those that strict mode refused to compile."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice

from kernelcache.entries.explain import Explanation
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.selection import NoSuchEntry, is_like_an_id, resolve_id, shown, with_id
from kernelcache.events.event import REMOTE
from kernelcache.events.outcomes import MISS
from kernelcache.events.report import ReportedEvent
from kernelcache.events.run_log import RunLog
from kernelcache.storage.local import refused_misses
from kernelcache.storage.local.store import Store
from kernelcache.workflows.queries import named

# A larger store is searched through its indexes, if they find enough.
_LISTED_WHOLE = 2000
_RUNS_READ = 20
# A function has up to three graphs, but a pattern may match any number of names.
_MAX_NAMES = 5
# Takes a miss, and what strict mode said of it if it refused that.
Explain = Callable[[IndexRow, Explanation | None], Explanation]


def latest_misses(
    store: Store, which: str | None, count: int | None, explain: Explain, *, with_memos: bool
) -> list[Explanation]:
    """Explains the latest misses, or those with a name or an id. Raises NoSuchEntry if none has that.

    With no `count`, it takes the latest of each name that `which` finds.
    """
    # One that has been compiled since is explained as an entry.
    refused = {each.wanted.id: each for each in refused_misses.noted(store.folder) if not store.ids(each.wanted.id)}
    fetched = _lately_fetched(store) if which is None else set()

    def among(rows: Iterable[IndexRow]) -> list[IndexRow]:
        compiled = (row for row in shown(rows, with_memos) if which is not None or row.id not in fetched)
        return [*compiled, *(each.wanted for each in refused.values())]

    chosen = []
    if store.usage()[0] > _LISTED_WHOLE:
        chosen = [row for row in among(_lately_stored(store, which)) if which in (None, row.name)]
    if not chosen and which is not None and len(which) >= 8 and is_like_an_id(which):
        with suppress(NoSuchEntry):
            chosen = list(store.rows(resolve_id(which, store)))
    if not chosen or (len(chosen) < (count or 1) and which in (None, chosen[0].name)):
        chosen = among(store.rows())
        if which is not None:
            chosen = _called(which, chosen, store)
    # The indexes do not know when an entry was last used.
    return [explain(next(store.rows(row.id), row), refused.get(row.id)) for row in _latest(chosen, count)]


def latest_among(rows: Sequence[IndexRow], which: str | None, count: int | None) -> list[IndexRow]:
    """Picks the latest of a remote's entries, or those with a name or an id. Raises NoSuchEntry if none has that."""
    if which is not None:
        ids = with_id(which, [row.id for row in rows]) if is_like_an_id(which) else []
        if not (rows := _named(which, rows) or [row for row in rows if row.id in ids]):
            raise NoSuchEntry(f"no entry has the name or id {which!r}; `kernelcache ls --remote` lists them")
    return _latest(rows, count)


def _latest(rows: Sequence[IndexRow], count: int | None) -> list[IndexRow]:
    newest_first = sorted(rows, key=lambda row: -row.created)
    if count:
        return newest_first[:count]
    by_name: dict[str, IndexRow] = {}
    for row in newest_first:
        by_name.setdefault(row.name, row)
    return list(by_name.values())[:_MAX_NAMES]


def _named(text: str, rows: Sequence[IndexRow]) -> list[IndexRow]:
    """A function's name also finds its graphs, such as "f (forward)"."""
    return named(text, rows) or [row for row in rows if row.name.startswith(f"{text} (")]


def _lately_fetched(store: Store) -> set[str]:
    """Returns the entries that came into the store as hits of the latest runs, and so were no misses here."""
    events = [event for report in islice(RunLog(store.folder).reports(), _RUNS_READ) for event in report.events]
    return {event.id for event in events if event.tier == REMOTE} - {
        event.id for event in events if event.outcome == MISS
    }


def _lately_stored(store: Store, name: str | None) -> list[IndexRow]:
    """Lists the last entries to be stored, of any name and of this one, and those that the last run compiled."""
    rows = store.rows_like(IndexRow("-", name or "", "", "", {}, {}, 0.0, 0.0, 0, 0.0))
    # Hits from a remote are stored too, and may have come after these.
    rows += [row for event in _last_misses(store) if event.id for row in store.rows(event.id)]
    return list({row.id: row for row in rows}.values())


def _last_misses(store: Store) -> list[ReportedEvent]:
    report = next(RunLog(store.folder).reports(), None)
    return report.with_outcome(MISS) if report else []


def _called(text: str, rows: list[IndexRow], store: Store) -> list[IndexRow]:
    if found := _named(text, rows):
        return found
    if not is_like_an_id(text):
        reasons = (f"in the last run it missed, as {each.reason}" for each in _last_misses(store) if each.name == text)
        raise NoSuchEntry(f"no entry is named {text!r}; {next(reasons, '`kernelcache ls` lists them')}")
    # A refused miss has no bytes.
    refused = [row for row in rows if not row.bytes and with_id(text, [row.id])]
    return refused or list(store.rows(resolve_id(text, store)))
