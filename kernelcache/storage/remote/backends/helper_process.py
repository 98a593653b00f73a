"""A remote whose client runs in a new process, for a forked child in which it cannot run.

Each call has a socket of its own, on which it is answered by a thread of its own. Messages are (kind, value).
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from kernelcache.entries.record import MAX_RECORD_BYTES
from kernelcache.errors import DamagedRecord
from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Listed, Remote, RemoteFault, open_remote
from kernelcache.support.blob import Blob, Chunk, Scratch

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_ANSWER, _RECORD, _MOVED, _EXPECTED = "answer", "record", "moved", "expected"


class RemoteInHelper(Remote):
    """Passes calls to a helper process, which ends when this one does."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        with self.faults():
            self._control, theirs = socket.socketpair()
            with theirs:
                self._helper = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            with self._connect() as connection:
                # Not on the command line, which any user can read.
                connection.send((address, socket_timeout))
                if not connection.poll(socket_timeout):
                    raise TimeoutError("its helper process did not start")
                _answer(connection, None)

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked."""
        data: Blob | None = self._call("get", entry_id=entry_id, use=use, scratch=scratch)
        return data

    def read_part(self, entry_id: str, start: int, stop: int) -> bytes:
        """Returns some bytes of a record."""
        return bytes(self._call("read_part", entry_id=entry_id, start=start, stop=stop))

    def put(self, entry_id: str, data: Blob, *, replace: bool = False) -> bool:
        """Stores a record, and returns whether it did."""
        return bool(self._call("put", data, entry_id=entry_id, replace=replace))

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the records whose ids start with `prefix`."""
        return [*self._call("list", prefix=prefix)]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries."""
        self._call("remove", entry_ids=[*entry_ids])

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Names a helper that has gone."""
        has_ended = isinstance(error, EOFError | ConnectionError)
        return (RemoteFault, "its helper process has ended") if has_ended else super().cause(error)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._control.close()

    def _connect(self) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return Connection(ours.detach())

    def _call(self, method: str, data: Blob | None = None, scratch: Scratch = None, **arguments: object) -> Any:
        with self.faults(), self._connect() as connection:
            connection.send((method, arguments))
            if data is not None:
                _send_record(connection, data)
            return _answer(connection, scratch)


def _answer(connection: Connection, scratch: Scratch) -> Any:
    while True:
        kind, value = connection.recv()
        if kind == _MOVED:
            progress.moved(value[0], extra_seconds=value[1])
        elif kind == _EXPECTED:
            progress.expect(value)
        elif kind == _RECORD:
            return Blob.collect(_received(connection), MAX_RECORD_BYTES, scratch)
        elif isinstance(value, Exception):
            raise value
        else:
            return value


def _send_record(connection: Connection, data: Blob) -> None:
    for chunk in progress.watched(data.chunks()):
        connection.send_bytes(chunk)
    connection.send_bytes(b"")


def _received(connection: Connection) -> Iterator[Chunk]:
    return progress.watched(iter(connection.recv_bytes, b""))


class _PassedOn(progress.Progress):
    """Sends each sign of life to the process that waits."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def note(self, size: int = 0, extra_seconds: float = 0.0) -> None:
        """Sends it, or raises OSError if the caller has gone."""
        self._connection.send((_MOVED, (size, extra_seconds)))

    def expect(self, size: int) -> None:
        """Sends a declared size."""
        self._connection.send((_EXPECTED, size))


def serve(descriptor: int) -> None:
    """Answers calls in the helper. Only the two processes write to the sockets, so nothing stored is unpickled."""
    # Ctrl-C reaches the whole process group, and the job may still have uploads to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    connections = _connections(socket.socket(fileno=descriptor))
    with next(connections) as first:
        try:
            remote = open_remote(*first.recv())
        except RemoteFault as fault:
            first.send((_ANSWER, fault))
            return
        first.send((_ANSWER, None))
    for connection in connections:
        threading.Thread(target=_serve_call, args=(remote, connection), daemon=True).start()
    os._exit(0)


def _connections(control: socket.socket) -> Iterator[Connection]:
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        yield Connection(descriptors[0])


def _serve_call(remote: Remote, connection: Connection) -> None:
    with connection, suppress(EOFError, OSError):
        method, arguments = connection.recv()
        try:
            if method == "put":
                with remote.faults():
                    arguments["data"] = Blob.collect(_received(connection), MAX_RECORD_BYTES)
            with _PassedOn(connection).watching():
                answer = getattr(remote, method)(**arguments)
        except (RemoteFault, DamagedRecord) as error:
            answer = error
        if isinstance(answer, Blob):
            connection.send((_RECORD, None))
            _send_record(connection, answer)
        else:
            connection.send((_ANSWER, answer))
