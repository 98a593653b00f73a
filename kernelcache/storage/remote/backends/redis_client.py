"""redis-py, as the Redis back end uses it: it reports progress, and finds out for itself that a server is a cluster."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlencode

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import ClusterCrossSlotError, ClusterDownError, MovedError
from redis.retry import Retry

from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.support import forks
from kernelcache.support.blob import TooLarge
from kernelcache.support.locks import Lock

Command = tuple[object, ...]
# Commands in one round trip.
_BATCH = 500
# Keys that the server looks at in one round trip of a listing. Most may be another program's.
_SCANNED = 5000
# redis-py fails a call that finds its pool full. Callers' threads bound the connections instead.
_NO_LIMIT = 1 << 30
# Redis's own limit on a value.
MAX_VALUE_BYTES = 512 << 20
# Of a reply, apart from its values. The longest is the list of a hash's fields.
_MAX_UNDECLARED_BYTES = 64 << 20
# What comes before a value, or stands for a missing one.
_LENGTH = re.compile(rb"\$(-1|[0-9]{1,20})\r\n")
_MAX_LENGTH_BYTES = 23


class RedisClient:
    """A client of one server, or of the cluster that it belongs to. Making one touches no network."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        self._options = _options(address, socket_timeout)
        self._timeout = socket_timeout
        # Once more at once, for a connection that the server closed while it was idle.
        pool = redis.ConnectionPool(retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)), **self._options)
        self._client: Any = redis.Redis(connection_pool=pool)
        self._joining = Lock()
        # Making a connection touches no network. The first one imports modules, and would on an upload's thread.
        with forks.no_fork():
            pool.connection_class(**pool.connection_kwargs)

    def each(self, commands: Iterable[Command]) -> list[Any]:
        """Runs commands in few round trips, and returns their results. Each must be safe to run twice."""
        commands = list(commands)
        client = self._client
        try:
            batches = (commands[start : start + _BATCH] for start in range(0, len(commands), _BATCH))
            return [result for batch in batches for result in _run(client, batch, self._timeout)]
        except (MovedError, ClusterDownError):
            if isinstance(client, redis.RedisCluster):
                raise
        self._join_cluster()
        return self.each(commands)

    def evaluate(self, script: str, key: str, *arguments: object) -> Any:
        """Runs a Lua script on one key."""
        with progress.bounded(self._timeout):
            try:
                return self._client.eval(script, 1, key, *arguments)
            except MovedError:
                self._join_cluster()
                return self._client.eval(script, 1, key, *arguments)

    def hashes(self, pattern: str) -> Iterator[bytes]:
        """Yields the names of the hashes that match, from every node."""
        self._find_all_nodes(pattern)
        yield from self._client.scan_iter(match=pattern, count=_SCANNED, _type="hash")

    def memory_of_nodes(self, key: str) -> list[dict[str, Any]]:
        """Returns what each node says of its memory and its policy. `key` is any that this user may read."""
        with progress.bounded(self._timeout):
            self._find_all_nodes(key)
            if isinstance(self._client, redis.RedisCluster):
                nodes = self._client.get_primaries()  # type: ignore[no-untyped-call]
                return [self._client.info("memory", target_nodes=node) for node in nodes]
            return [self._client.info("memory")]

    def _find_all_nodes(self, key: str) -> None:
        # One node of a cluster would speak for itself without complaint. It is shown up by a question about keys of
        # two slots, which any user of our keys may ask, unlike INFO.
        try:
            self._client.exists(f"{key}{{a}}", f"{key}{{b}}")
        except ClusterCrossSlotError:
            self._join_cluster()

    def _join_cluster(self) -> None:
        with self._joining:
            if not isinstance(self._client, redis.RedisCluster):
                options = dict(self._options)
                if options.pop("db", 0):
                    raise ValueError("a Redis Cluster has only the database 0")
                # The keys of the other nodes can still be used while one is down.
                self._client = redis.RedisCluster(retry=Retry(NoBackoff(), 1), require_full_coverage=False, **options)


def _run(client: Any, commands: list[Command], timeout: float) -> list[Any]:
    batch = client.pipeline(transaction=False)
    for command in commands:
        batch.execute_command(*command)
    with progress.bounded(timeout):
        results: list[Any] = batch.execute(raise_on_error=False)
    # The client's own error would quote the whole command.
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def _options(address: Address, socket_timeout: float) -> dict[str, Any]:
    if not re.fullmatch(r"(/[0-9]+)?", address.path):
        raise ValueError("what follows the host must be a database's number, such as /0")
    query = urlencode([(name, secret.value) for name, secret in address.options])
    # redis://PASSWORD@host is how redis-cli takes a password alone.
    user, password = (address.user, address.password) if address.password else (None, address.user)
    defaults = {
        "username": user and os.fsdecode(user.value),
        "password": password and os.fsdecode(password.value),
        "socket_timeout": socket_timeout,
        "socket_connect_timeout": socket_timeout,
        "max_connections": _NO_LIMIT,
        "protocol": 2,
        # Telling the server the library's name would cost each new connection two round trips.
        "driver_info": None,
    }
    read_url: Any = parse_url
    from_url = read_url(f"{address.scheme.replace('valkey', 'redis')}://{address.host}{address.path}?{query}")
    options: dict[str, Any] = defaults | from_url
    return options | {"connection_class": _TlsConnection if "connection_class" in from_url else _Connection}


class _Replies:
    """Follows the replies to one request, and reports the lengths that their values declare."""

    def __init__(self) -> None:
        # The bytes of a value that are still to come, and else the start of whatever follows the last value.
        self._left, self._next = 0, b""
        self._undeclared = 0

    def add(self, data: bytes | memoryview) -> None:
        """Takes the next bytes. Raises OSError for more than any reply has."""
        progress.moved(len(data))
        rest, self._left = self._next + data[self._left :], max(self._left - len(data), 0)
        position = 0
        while match := _LENGTH.match(rest, position):
            if (size := int(match[1])) > MAX_VALUE_BYTES:
                raise TooLarge(MAX_VALUE_BYTES)
            progress.expect(max(size, 0))
            position = match.end() + (size + 2 if size >= 0 else 0)
        self._left += max(position - len(rest), 0)
        self._next = rest[position : position + _MAX_LENGTH_BYTES]
        self._undeclared += max(len(rest) - position, 0)
        if self._undeclared > _MAX_UNDECLARED_BYTES:
            raise TooLarge(_MAX_UNDECLARED_BYTES)


class _WatchedSocket:
    """A socket that reports the bytes that pass, and whose timeout is for each piece of a long value."""

    def __init__(self, socket: Any) -> None:
        self._socket = socket
        self._replies = _Replies()
        progress.moved()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def recv(self, *arguments: int) -> bytes:
        """Receives bytes."""
        data: bytes = self._socket.recv(*arguments)
        self._replies.add(data)
        return data

    def recv_into(self, buffer: bytearray, *arguments: object) -> int:
        """Receives bytes into a buffer, as hiredis does."""
        count: int = self._socket.recv_into(buffer, *arguments)
        self._replies.add(memoryview(buffer)[:count])
        return count

    def sendall(self, data: bytes | memoryview) -> None:
        """Sends bytes. That the system took the first piece says nothing of the server."""
        view, self._replies = memoryview(data), _Replies()
        for start in range(0, len(view), progress.PIECE_BYTES):
            self._socket.sendall(view[start : start + progress.PIECE_BYTES])
            if start:
                progress.expect(progress.PIECE_BYTES)
                progress.moved(progress.PIECE_BYTES)


class _Watching:
    def _connect(self) -> Any:
        return _WatchedSocket(super()._connect())  # type: ignore[misc]


class _Connection(_Watching, redis.Connection):
    pass


class _TlsConnection(_Watching, redis.SSLConnection):
    pass
