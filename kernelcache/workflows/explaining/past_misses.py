"""Explains a miss afterwards: by its run's report if there is one, and otherwise by the nearest entry."""

from functools import cached_property

from kernelcache.entries.explain import Explanation
from kernelcache.entries.index_row import IndexRow
from kernelcache.events.miss_causes import FIRST_RUN
from kernelcache.events.report import ReportedEvent, RunReport
from kernelcache.events.run_log import RunLog
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.store import Store
from kernelcache.workflows.explaining.reported import miss_of
from kernelcache.workflows.explaining.stored import Explainer, readable_bundles
from kernelcache.workflows.sharing.shared_runs import MAX_RUNS, SharedRuns
from kernelcache.workflows.sharing.transfer import RemoteEntries


class PastMisses:
    """The runs and the entries of this node, and perhaps of a remote. Each listing is made once, when it is needed."""

    def __init__(self, store: Store, settings: Settings, remote: RemoteEntries | None) -> None:
        self._remote = remote
        self._explainer = Explainer(store, readable_bundles(settings.bundles), remote)
        self._sources: list[RunLog | SharedRuns] = [RunLog(store.folder)]
        if remote:
            self._sources.append(SharedRuns(remote.client))
        self._runs: dict[RunLog | SharedRuns, list[RunReport]] = {}

    @cached_property
    def remote_rows(self) -> list[IndexRow]:
        """The remote's entries."""
        return self._remote.rows() if self._remote else []

    def explain(self, row: IndexRow, refusal: Explanation | None = None) -> Explanation:
        """Says why an entry missed. `refusal` is what strict mode said of it, if it refused the compile."""
        if (found := self._report_of(row)) is None:
            return refusal or self._explainer.explain(row, self.remote_rows)
        reported = self._explainer.as_reported(row, *found)
        if found[1].cause == FIRST_RUN and (compared := self._explainer.explain(row)).nearest:
            other = self._report_of(compared.nearest)
            # It is no other job's if this very run compiled it, or if none did, as when the job ran without `run`.
            if other is None or other[0].id == found[0].id:
                return compared._replace(reported=reported.reported, run=reported.run)
        return reported

    def _report_of(self, row: IndexRow) -> tuple[RunReport, ReportedEvent] | None:
        for source in self._sources:
            if source not in self._runs:
                self._runs[source] = source.summaries(None, MAX_RUNS)
            if found := miss_of(row, self._runs[source], source.whole):
                return found
        return None
