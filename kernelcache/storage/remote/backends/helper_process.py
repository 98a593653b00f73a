"""A remote whose client runs in a new process, for a forked child in which it cannot run."""

import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from kernelcache.entries.envelope import FORMAT_VERSION
from kernelcache.errors import DamagedRecord
from kernelcache.settings.address import Address
from kernelcache.storage.remote.backend import Listed, Remote, RemoteFault, open_remote
from kernelcache.support.blob import Blob, Scratch

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class RemoteInHelper(Remote):
    """Passes one call at a time to a helper process, which ends when this one does."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        self._turn = threading.Lock()
        with self.faults():
            ours, theirs = socket.socketpair()
            with theirs:
                self._helper = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            self._connection = Connection(ours.detach())
            # Not on the command line, which any user can read.
            self._connection.send((address, socket_timeout))
            if not self._connection.poll(socket_timeout):
                raise TimeoutError("its helper process did not start")
            self._answer()

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked."""
        data: Blob | None = self._call("get", entry_id, use=use)
        return data

    def put(self, entry_id: str, data: Blob, *, version: int = FORMAT_VERSION, replace: bool = False) -> bool:
        """Stores a record, and returns whether it did."""
        return bool(self._call("put", entry_id, data, version=version, replace=replace))

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists the records whose ids start with `prefix`."""
        return [*self._call("list", prefix)]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries, in every version."""
        self._call("remove", [*entry_ids])

    def _call(self, method: str, *args: object, **kwargs: object) -> Any:
        with self._turn, self.faults():
            self._connection.send((method, args, kwargs))
            return self._answer()

    def _answer(self) -> Any:
        try:
            answer = self._connection.recv()
        except EOFError:
            raise OSError("its helper process has ended") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve(descriptor: int) -> None:
    """Answers calls in the helper. Only the two processes write to the socket, so nothing stored is unpickled."""
    # Ctrl-C reaches the whole process group, and the job may still have uploads to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    connection = Connection(descriptor)
    try:
        remote = open_remote(*connection.recv())
    except RemoteFault as fault:
        connection.send(fault)
        return
    answer = None
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            connection.send(answer)
            method, args, kwargs = connection.recv()
            try:
                answer = getattr(remote, method)(*args, **kwargs)
            except (RemoteFault, DamagedRecord) as error:
                answer = error
