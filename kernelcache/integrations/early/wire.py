"""How a job's processes talk to its watcher: one request and one answer, each a list of texts, over a Unix socket.

The socket's name is abstract. So it is no file, belongs to this node alone, and is free again once its watcher has
gone, however that ended. Any user can take or call such a name, so each side checks the other's.
"""

# `socket` takes milliseconds to import.
import _socket
import os
import sys

JOIN, LEAVE = "join", "leave"


def address_of(*words: str) -> bytes:
    """Names the socket of one of this user's jobs."""
    return "-".join(["\0kernelcache", str(os.geteuid()), *words]).encode()


def new_socket() -> _socket.socket:
    """Makes a socket that no child inherits."""
    return _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)


def ask(address: bytes, request: list[str], seconds: float) -> list[str]:
    """Returns a watcher's answer. Raises ConnectionError if there is none, and PermissionError for another user's."""
    connection = new_socket()
    try:
        connection.settimeout(seconds)
        connection.connect(address)
        # A process may have dropped root since it joined.
        if peer_of(connection)[1] not in (0, os.geteuid()):
            raise PermissionError("another user has the job's socket")
        send(connection, request)
        return receive(connection)
    finally:
        connection.close()


def say_left(process: str) -> None:
    """Shows, until this process has died, that it has left its runs. Raises OSError."""
    sign = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    # Python would close it well before the process ends.
    try:
        sign.bind(_sign_of(process))
    finally:
        sign.detach()


def has_left(process: str) -> bool:
    """Whether a living process has called `say_left`."""
    try:
        probe = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    except OSError:
        return False
    try:
        return probe.connect_ex(_sign_of(process)) == 0
    finally:
        probe.close()


def _sign_of(process: str) -> bytes:
    return f"\0kernelcache-left-{process}".encode()


def peer_of(connection: _socket.socket) -> tuple[int, int]:
    """Returns the ids of the other side's process and user."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[:4], sys.byteorder), int.from_bytes(credentials[4:8], sys.byteorder)


def send(connection: _socket.socket, texts: list[str]) -> None:
    """Sends a whole message."""
    connection.sendall(b"".join(os.fsencode(text) + b"\0" for text in texts), _socket.MSG_NOSIGNAL)
    connection.shutdown(_socket.SHUT_WR)


def receive(connection: _socket.socket) -> list[str]:
    """Returns a whole message, or raises ConnectionError."""
    data = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    if not data.endswith(b"\0"):
        raise ConnectionResetError("the job's watcher ended without an answer")
    return [os.fsdecode(text) for text in data.split(b"\0")[:-1]]
