"""Run reports in a remote, where they cover a fleet."""

import math
import os
from contextlib import suppress
from functools import partial

from kernelcache.entries.key import HALF_ID, SIBLING_PREFIX
from kernelcache.entries.record import decode, encode
from kernelcache.entries.run_entries import BOUNDS, HEARTBEAT_PREFIX, REPORT_PREFIX, heartbeat_key, report_key
from kernelcache.entries.selection import CLOCK_SKEW_SECONDS
from kernelcache.entries.signing import only_trusts
from kernelcache.errors import DamagedRecord
from kernelcache.events.liveness import as_of_now, in_state_of, is_wanted
from kernelcache.events.report import ENDED, RUNNING, RunReport
from kernelcache.settings.address import BACK_ENDS
from kernelcache.settings.folder import Folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.support.locks import Lock
from kernelcache.support.threads import side_by_side
from kernelcache.workflows.sharing.report_entries import entry_for, entry_id_of, last_words, report_in, summary_in

MAX_RUNS = BOUNDS[REPORT_PREFIX].entries
# One run in this many trims the run data, as listing it all takes a while.
_TRIM_EVERY = 32
_READERS = 16
# A heartbeat lists only its costliest misses, as it is sent again and again.
_EVENTS_IN_A_HEARTBEAT = 200


def breakers_for(folder: Folder, settings: Settings) -> list[CircuitBreaker]:
    """Makes a hold on each remote that a job uses, with that of the settings last.

    All steps of a run share these, so that they reuse a connection, and a dead remote costs them one timeout.
    """
    remote = settings.remote and settings.remote.with_token(settings.remote_token)
    return [CircuitBreaker(address, settings.remote_timeout) for address in folder.remotes(remote)]


class SharedRun:
    """One run's reports to one remote: heartbeats while it runs, and then the final one."""

    def __init__(self, breaker: CircuitBreaker) -> None:
        self._breaker = breaker
        self._sending = Lock()
        # The id and the number of the heartbeat that the remote holds.
        self._held, self._number = "", 0
        self._may_replace = True
        self._has_ended = False
        # Whether the remote has taken the final report.
        self.is_delivered = False
        self._is_to_trim = os.urandom(1)[0] % _TRIM_EVERY == 0

    def beat(self, report: RunReport) -> None:
        """Uploads the report so far, for as long as that takes. Raises RemoteFault, and leaves the breaker as it is."""
        remote = self._breaker.remote()
        with self._sending:
            if self._has_ended:
                return
            self._send_beat(remote, report.cut_to(_EVENTS_IN_A_HEARTBEAT))
        # Here no job waits for it, and runs that never end do their share.
        self._trim_if_chosen(remote)

    def finish(self, report: RunReport) -> None:
        """Uploads the final report, within the remote's timeout. Raises RemoteFault."""
        self._has_ended = True
        # A remote that lists the run is worth one more timeout, since it would otherwise call it lost.
        if self._breaker.is_down() and not self._held:
            raise RemoteFault(self._breaker.trouble)
        record = encode(entry_for(report))
        self._breaker.in_time(lambda remote: remote.upload(record, None))
        self.is_delivered = True
        # A job need not have the right to remove.
        with suppress(RemoteFault):
            self._breaker.in_time(self._tidy)

    def _send_beat(self, remote: Remote, report: RunReport) -> None:
        if self._held and self._may_replace:
            try:
                remote.upload(encode(entry_for(report, self._number)), None, replace=True)
                return
            except Refusal:
                pass
        # Some credentials can only create, so each heartbeat then takes a new name.
        earlier, number = self._held, self._number + bool(self._held)
        remote.upload(encode(entry_for(report, number)), None)
        self._held, self._number = heartbeat_key(report.job, report.id, number).id, number
        if earlier:
            self._may_replace = False
            with suppress(Refusal):
                remote.remove([earlier])

    def _tidy(self, remote: Remote) -> None:
        with self._sending:
            if self._held:
                remote.remove([self._held])
        self._trim_if_chosen(remote)

    def _trim_if_chosen(self, remote: Remote) -> None:
        if self._is_to_trim:
            trim(remote)
            self._is_to_trim = False


def finish(runs: list[SharedRun], report: RunReport, settings: Settings) -> list[str]:
    """Uploads a final report to each remote, and returns the faults."""
    faults = []
    for run in runs:
        try:
            run.finish(report)
        except RemoteFault as fault:
            # A node that cannot sign uploads no kernel, and so is often given no right to write.
            if not (isinstance(fault, Refusal) and only_trusts(settings.signing_key)):
                faults.append(str(fault))
    return faults


def send_late(remote: Remote, report: RunReport) -> None:
    """Uploads the final report of an earlier run, for as long as that takes. Raises RemoteFault."""
    remote.upload(encode(entry_for(report)), None)
    # A heartbeat that stays counts for nothing beside a final report.
    with suppress(RemoteFault):
        remote.remove([heartbeat_key(report.job, report.id, 0).id])


def trim(remote: Remote) -> None:
    """Removes the oldest run data of each kind that is past its bound. The service does that by itself."""
    if BACK_ENDS[remote.address.scheme] == "http":
        return
    for prefix, bound in BOUNDS.items():
        if oldest := bound.excess((each.id, each.bytes) for each in _latest_first(remote.list(prefix))):
            remote.remove(oldest)


class SharedRuns:
    """The runs of a remote, as a `RunLog` has those of a folder."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self.place = str(remote.address)
        # The heartbeat that each summary came from, by its run's id and age.
        self._heartbeats: dict[tuple[str, float], str] = {}

    def summaries(
        self, job: str | None = None, limit: int | None = None, *, since: float | None = None
    ) -> list[RunReport]:
        """Lists the runs without their events: all, or those of one job, or those that went on at `since` or later."""
        of_job = "" if job is None else report_key(job, "any").id[HALF_ID:SIBLING_PREFIX]
        # In this order, a run that ends meanwhile is in at least one of the two.
        beats, finals = self._remote.list(HEARTBEAT_PREFIX + of_job), self._remote.list(REPORT_PREFIX + of_job)
        ended = {each.id[HALF_ID:] for each in finals}
        earliest = -math.inf if since is None else since - CLOCK_SKEW_SECONDS
        listed = [*finals, *(each for each in beats if each.id[HALF_ID:] not in ended)]
        unread = _latest_first([each for each in listed if each.time >= earliest])
        found: list[RunReport] = []
        # Each may cost a request. One that was stored before a run started cannot be of a later run.
        while unread and not (limit and len(found) >= limit and unread[0].time <= found[limit - 1].started):
            count = max(limit or len(unread), len(found))
            read = side_by_side(partial(self._summary, ended), unread[:count], _READERS)
            found = last_words([*found, *(run for run in read if run and is_wanted(run, job, since))])
            del unread[:count]
        return found[:limit]

    def whole(self, summary: RunReport) -> RunReport | None:
        """Returns a run with its events, or None if it is gone or damaged."""
        heartbeat = summary.state != ENDED and self._heartbeats.get((summary.id, summary.seconds))
        report = (self._report(heartbeat) if heartbeat else None) or self._report(entry_id_of(summary))
        return report and in_state_of(summary, report)

    def _summary(self, ended: set[str], listed: Listed) -> RunReport | None:
        """Reads a report's totals. `ended` has the second half of each final report's id."""
        report = summary_in(self._remote.row(listed))
        if report is None or report.state != RUNNING:
            return report
        if entry_id_of(report)[HALF_ID:] in ended:
            return None
        self._heartbeats[report.id, report.seconds] = listed.id
        return as_of_now(report, listed.time)

    def _report(self, entry_id: str) -> RunReport | None:
        with suppress(DamagedRecord):
            if (data := self._remote.get(entry_id, use=False)) is not None:
                return report_in(decode(data, entry_id).entry)
        return None


def _latest_first(listed: list[Listed]) -> list[Listed]:
    return sorted(listed, key=lambda each: -each.time)
