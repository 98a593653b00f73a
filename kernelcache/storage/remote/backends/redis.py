"""Redis or Valkey: one hash for each kernel, with a field for each toolchain's build of it."""

import os
import re
import time
from collections.abc import Collection
from typing import Any
from urllib.parse import urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kernelcache.entries.envelope import FORMAT_VERSION, VERSIONS
from kernelcache.entries.key import HALF_ID
from kernelcache.settings.address import Address
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import ID
from kernelcache.support import forks
from kernelcache.support.blob import Blob, Scratch

_TIME = ":time"
# Commands in one round trip.
_BATCH = 500
# Redis's own limit on a value.
_MAX_VALUE_BYTES = 512 << 20


class RedisRemote(Remote):
    """A remote in Redis or Valkey."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        if not re.fullmatch(r"(/[0-9]+)?", address.path):
            raise self.fault(RemoteFault, "what follows the host must be a database's number, such as /0")
        query = urlencode([(name, secret.value) for name, secret in address.options])
        # redis://PASSWORD@host is how redis-cli takes a password alone.
        user, password = (address.user, address.password) if address.password else (None, address.user)
        with self.faults():
            self._client: Any = redis.Redis.from_url(
                f"{address.scheme.replace('valkey', 'redis')}://{address.host}{address.path}?{query}",
                username=user and os.fsdecode(user.value),
                password=password and os.fsdecode(password.value),
                socket_timeout=socket_timeout,
                socket_connect_timeout=socket_timeout,
                # Once more at once, for a connection that the server closed while it was idle.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
                protocol=2,
            )
            # Making a connection touches no network. The first one imports modules, and would on an upload's thread.
            pool = self._client.connection_pool
            with forks.no_fork():
                pool.connection_class(**pool.connection_kwargs)

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked. It asks for every version in one round trip."""
        with self.faults():
            found = self._each([("HGET", *_place(entry_id, version)) for version in VERSIONS])
        return next((Blob(data) for data in found if data is not None), None)

    def put(self, entry_id: str, data: Blob, *, version: int = FORMAT_VERSION, replace: bool = False) -> bool:
        """Stores a record, and returns whether it did."""
        if len(data) > _MAX_VALUE_BYTES:
            raise self.fault(Refusal, "Redis takes no entry over 512 MiB")
        key, field = _place(entry_id, version)
        with self.faults():
            command = "HSET" if replace else "HSETNX"
            _, is_new = self._each([(command, key, field + _TIME, time.time()), (command, key, field, data.view())])
        return replace or bool(is_new)

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists every record, or those whose ids start with half an id or more."""
        with self.faults():
            if prefix:
                hashes = [(version, prefix[:HALF_ID]) for version in VERSIONS]
            else:
                hashes = [(version, half) for version in VERSIONS for half in self._first_halves(version)]
            fields = self._each([("HKEYS", _place(half, version)[0]) for version, half in hashes])
            found = [
                (entry_id, version)
                for (version, half), names in zip(hashes, fields)
                for name in names
                if ID.fullmatch(entry_id := half + name.decode("latin-1")) and entry_id.startswith(prefix)
            ]
            places = [_place(*each) for each in found]
            sizes = self._each([("HSTRLEN", key, field) for key, field in places])
            times = self._each([("HGET", key, field + _TIME) for key, field in places])
        return [Listed(each[0], size, _seconds(stored), each[1]) for each, size, stored in zip(found, sizes, times)]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries, in every version."""
        places = [_place(entry_id, version) for entry_id in entry_ids for version in VERSIONS]
        with self.faults():
            self._each([("HDEL", key, field, field + _TIME) for key, field in places])

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Tells a server that said no from one that is gone."""
        if isinstance(error, redis.AuthenticationError):
            return Refusal, "the password is missing or wrong; put it in the URL or in KERNELCACHE_REMOTE_TOKEN"
        return Refusal if isinstance(error, redis.ResponseError) else RemoteFault, super().cause(error)[1]

    def _first_halves(self, version: int) -> set[str]:
        pattern = _place("", version)[0] + "[0-9a-f]" * HALF_ID
        return {key[-HALF_ID:].decode() for key in self._client.scan_iter(pattern, _BATCH, "hash")}

    def _each(self, commands: Collection[tuple[object, ...]]) -> Any:
        """Runs commands in few round trips, and returns their results."""
        results, batch = [], self._client.pipeline(transaction=False)
        for command in commands:
            if len(batch.execute_command(*command)) == _BATCH:
                results += batch.execute(raise_on_error=False)
        results += batch.execute(raise_on_error=False)
        # The client's own error would quote the whole command.
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


def _place(entry_id: str, version: int) -> tuple[str, str]:
    """Names the hash and the field of a record."""
    return f"kernelcache:v{version}:{entry_id[:HALF_ID]}", entry_id[HALF_ID:]


def _seconds(text: bytes | None) -> float:
    return float(text) if text and re.fullmatch(rb"[0-9]{1,10}(\.[0-9]*)?", text) else 0.0


connect = RedisRemote
