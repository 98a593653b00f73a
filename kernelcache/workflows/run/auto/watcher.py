"""The watcher: a process that keeps a job's run, from the job's first lookup until its last root has gone."""

import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from kernelcache.errors import describe
from kernelcache.events.report import ENDED, LOST, RunReport
from kernelcache.integrations.early import wire
from kernelcache.settings.settings import read_settings
from kernelcache.support.locks import Flag
from kernelcache.support.threads import in_background
from kernelcache.workflows.run.auto import naming
from kernelcache.workflows.run.auto.members import Members
from kernelcache.workflows.run.command import Follower
from kernelcache.workflows.run.scratch import scratch_folder
from kernelcache.workflows.run.tracking import Run

_POLL_SECONDS = 0.2
# For a member that has connected to send its request, and for the one that started this process to connect.
_REQUEST_SECONDS, _FIRST_SECONDS = 5.0, 10.0


def watch(listener: socket.socket, summary_of: Callable[[RunReport], str]) -> None:
    """Serves one run. Its summary goes to the member that leaves last, unless that dies instead."""
    listener.settimeout(_POLL_SECONDS)
    members = Members()
    with ExitStack() as stack:
        if not (first := _first_join(listener, members)):
            return
        connection, request = first
        try:
            kept = _KeptRun(stack.enter_context(scratch_folder()), *request[2:])
        except Exception as error:
            _answer(connection, ["", f"its run does not start: {describe(error)}"])
            return
        last = _serve(listener, first, members, kept.folder)
        # Whoever comes now starts another run.
        listener.close()
        summary = summary_of(kept.end(members))
    # Only now that the folder is removed, since this process may be killed as soon as that member exits.
    if last:
        _answer(last, [summary])


class _KeptRun:
    """A run, and the thread that follows its journal, so that no member waits for that."""

    def __init__(self, folder: str, root: str, kind: str, program: str, started: str, *members_command: str) -> None:
        self.folder = folder
        settings, command = read_settings(), naming.command_of(root)
        job = settings.job or naming.default_name(kind, program, command)
        self._run = Run([*command, *members_command], settings, job, age=max(time.monotonic() - float(started), 0.0))
        self._follower = Follower(folder, None, self._run.look, None, announces=False)
        self._run.start(self._follower.journal)
        self._is_over, self._has_stopped = Flag(), Flag()
        if not in_background(self._follow, "journal"):
            self._has_stopped.set()

    def end(self, members: Members) -> RunReport:
        self._is_over.set()
        self._has_stopped.wait()
        journal = self._follower.read_the_rest()
        return self._run.end(journal, members.status, state=LOST if members.is_lost else ENDED)

    def _follow(self) -> None:
        while not self._is_over.wait(_POLL_SECONDS):
            self._follower.look()
        self._has_stopped.set()


_Call = tuple[socket.socket, list[str]]


def _first_join(listener: socket.socket, members: Members) -> _Call | None:
    deadline = time.monotonic() + _FIRST_SECONDS
    while time.monotonic() < deadline:
        if call := _next_call(listener, members):
            # A member that has given up waiting would have a report that lacks its kernels.
            if call[1][0] == wire.JOIN and not _has_hung_up(call[0]):
                return call
            _answer(call[0], [""])
            deadline = min(deadline, time.monotonic() + 5 * _POLL_SECONDS)
    return None


def _has_hung_up(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLHUP)
    return bool(poll.poll(0))


def _serve(listener: socket.socket, call: _Call | None, members: Members, folder: str) -> socket.socket | None:
    """Answers members until the run ends. Returns the connection of the last, if that has left and so waits."""
    while True:
        match call:
            case connection, [wire.JOIN, process, root, kind, *_]:
                members.add(process, root, kind)
                _answer(connection, [folder, ""])
            case connection, [wire.LEAVE, process, status]:
                members.remove(process, int(status) if status else None)
                if members.end_with(process):
                    return connection
                _answer(connection, [""])
            case None:
                members.drop_a_waiting_parent()
                if members.are_gone():
                    return None
        call = _next_call(listener, members)


def _next_call(listener: socket.socket, members: Members) -> _Call | None:
    """Returns a member's connection and request, or None after a short while."""
    with suppress(OSError), ExitStack() as stack:
        connection = stack.enter_context(listener.accept()[0])
        connection.settimeout(_REQUEST_SECONDS)
        process_id, user = wire.peer_of(connection)
        # A member may have dropped root since it joined.
        if user != os.geteuid() and not members.has(process_id):
            return None
        request = wire.receive(connection)
        stack.pop_all()
        return connection, request
    return None


def _answer(connection: socket.socket, texts: list[str]) -> None:
    with suppress(OSError), connection:
        wire.send(connection, texts)
