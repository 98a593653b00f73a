"""Sends the final reports that a remote did not take when their runs ended."""

import os
import random
from contextlib import suppress

from kernelcache.errors import KernelCacheError
from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import Folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.local.debts import ledger_for
from kernelcache.storage.remote.backend import Oversized
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.support.files import names_in, remove_file
from kernelcache.support.threads import in_background
from kernelcache.workflows.sharing.shared_runs import send_late

_FOLDER = "owed-reports"


class OwedReports:
    """The reports of a folder's log that one remote is owed. Each debt is an empty file, named for both."""

    def __init__(self, folder: Folder, breaker: CircuitBreaker, settings: Settings) -> None:
        self._folder, self._breaker, self._log = folder, breaker, RunLog(folder)
        self._place = os.path.join(folder.root, _FOLDER)
        self._prefix = os.path.basename(ledger_for(folder, breaker.address, settings).path) + "-"

    def note(self, run_id: str) -> None:
        """Notes a debt, and drops those to any remote whose reports have left the log."""
        with suppress(OSError):
            # In this order, the debt of a run that ends meanwhile is kept.
            names, kept = names_in(self._folder.make(_FOLDER)), self._log.ids()
            self._folder.open(self._path(run_id)).close()
            for name in names:
                if name.partition("-")[2] not in kept:
                    remove_file(os.path.join(self._place, name))

    def settle(self, run_id: str) -> None:
        """Ends a debt."""
        remove_file(self._path(run_id))

    def start_sending(self) -> None:
        """Sends what is owed until the first fault, on a thread that nothing waits for."""
        owed = [name.removeprefix(self._prefix) for name in names_in(self._place) if name.startswith(self._prefix)]
        # Whoever cannot remove a debt would send it in every run.
        if owed and os.access(self._place, os.W_OK):
            in_background(lambda: self._send(owed), "owed-reports")

    def _send(self, run_ids: list[str]) -> None:
        with suppress(KernelCacheError, OSError):
            # One that is always refused must not always come first.
            for run_id in random.sample(run_ids, len(run_ids)):
                if report := self._log.report_of(run_id):
                    with suppress(Oversized):
                        send_late(self._breaker.remote(), report)
                self.settle(run_id)

    def _path(self, run_id: str) -> str:
        return os.path.join(self._place, self._prefix + run_id)
