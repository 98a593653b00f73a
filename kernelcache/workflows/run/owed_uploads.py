"""After a job, sends the uploads that it or an earlier one left owed."""

import time
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

from kernelcache.events.event import Events
from kernelcache.settings.folder import Folder
from kernelcache.settings.settings import Settings
from kernelcache.storage.local import debts
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.opening import store_in
from kernelcache.storage.remote.backend import RemoteFault
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.storage.remote.tier import RemoteTier, remote_tiers
from kernelcache.storage.revocation_watch import RevocationWatch
from kernelcache.support.log import inform, printable
from kernelcache.workflows.run.supervising.late_signals import is_hurried, unless_hurried

_POLL_SECONDS = 0.05


class _Quiet(Events):
    """Logs faults at the info level, since the job has warned of them and the summary counts what is left."""

    def fault(self, topic: Hashable, message: str) -> None:
        inform(lambda: printable(message))


def send(folder: Folder, settings: Settings, breakers: list[CircuitBreaker]) -> None:
    """Sends what is owed, and waits as the end of a job does. `breakers` are the run's own, one for each remote.

    A remote that was down during the job is tried again, since it may be back. A silent one costs one timeout.
    """
    watch = RevocationWatch(folder, settings, lambda: remotes)
    remotes: list[RemoteTier] = remote_tiers(folder, settings, _Quiet(folder), watch.check)
    for remote, breaker in zip(remotes, breakers):
        if before := len(remote.sender.ledger.debts()):
            unless_hurried(partial(_send_to, remote, settings.remote_timeout), None)
            if is_hurried() and remote.sender.ledger.debts():
                # The end of this process would otherwise wait for them too.
                remote.give_up("the run was told to end")
            if remote.trouble:
                breaker.trip(RemoteFault(remote.trouble))
            elif len(remote.sender.ledger.debts()) < before:
                breaker.recover()
    with suppress(StoreFault):
        debts.sweep(store_in(folder))


def _send_to(remote: RemoteTier, timeout: float) -> None:
    """Sends each debt once. One that another process holds gets a timeout to end or come free, as a rank is dying."""
    deadline, tried = time.monotonic() + timeout, set[debts.Debt]()
    while True:
        free = [debt for debt in remote.sender.ledger.debts() if debt not in tried and debt.is_free()]
        remote.sender.send_owed(free)
        tried.update(free)
        remote.close()
        if remote.trouble or tried.issuperset(remote.sender.ledger.debts()) or time.monotonic() >= deadline:
            return
        time.sleep(_POLL_SECONDS)
