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

from kernelcache.entries.key import HALF_ID
from kernelcache.entries.record import FORMAT_VERSION
from kernelcache.settings.address import Address
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import ID
from kernelcache.support import forks

_PREFIX = f"kernelcache:v{FORMAT_VERSION}:"
_TIME = ":time"
# Commands in one round trip.
_BATCH = 500


class RedisRemote(Remote):
    def __init__(self, address: Address, patience: float) -> None:
        super().__init__(address, patience)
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
                socket_timeout=patience,
                socket_connect_timeout=patience,
                # Once more at once, for a connection that the server closed while it was idle.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
                protocol=2,
            )
            # Making a connection touches no network. The first one imports modules, and would on an upload's thread.
            pool = self._client.connection_pool
            with forks.no_fork():
                pool.connection_class(**pool.connection_kwargs)

    def get(self, entry_id: str, *, use: bool = True) -> bytes | None:
        with self.faults():
            data: bytes | None = self._client.hget(*_place(entry_id))
            return data

    def put(self, entry_id: str, data: bytes, *, replace: bool = False) -> bool:
        key, field = _place(entry_id)
        with self.faults():
            commands = self._client.pipeline(transaction=False)
            store = commands.hset if replace else commands.hsetnx
            store(key, field + _TIME, time.time())
            store(key, field, data)
            results = commands.execute(raise_on_error=False)
            for result in results:
                if isinstance(result, Exception):
                    raise result
            return replace or bool(results[1])

    def list(self, prefix: str = "") -> list[Listed]:
        with self.faults():
            if prefix:
                keys = [(_PREFIX + prefix).encode()]
            else:
                keys = sorted(set(self._client.scan_iter(_PREFIX + "[0-9a-f]" * HALF_ID, _BATCH, "hash")))
            fields = self._each([("HKEYS", key) for key in keys])
            found = (key[len(_PREFIX) :] + field for key, names in zip(keys, fields) for field in names)
            ids = [text for each in found if ID.fullmatch(text := each.decode("latin-1"))]
            sizes = self._each([("HSTRLEN", *_place(entry_id)) for entry_id in ids])
            times = self._each([("HGET", *_place(entry_id, _TIME)) for entry_id in ids])
        return [Listed(entry_id, size, _seconds(stored)) for entry_id, size, stored in zip(ids, sizes, times)]

    def remove(self, entry_ids: Collection[str]) -> None:
        with self.faults():
            self._each([("HDEL", key, field, field + _TIME) for key, field in map(_place, entry_ids)])

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        if isinstance(error, redis.AuthenticationError):
            return Refusal, "the password is missing or wrong; put it in the URL or in KERNELCACHE_REMOTE_TOKEN"
        return Refusal if isinstance(error, redis.ResponseError) else RemoteFault, super().cause(error)[1]

    def _each(self, commands: Collection[tuple[object, ...]]) -> Any:
        results, batch = [], self._client.pipeline(transaction=False)
        for command in commands:
            if len(batch.execute_command(*command)) == _BATCH:
                results += batch.execute()
        return results + batch.execute()


def _place(entry_id: str, suffix: str = "") -> tuple[str, str]:
    return _PREFIX + entry_id[:HALF_ID], entry_id[HALF_ID:] + suffix


def _seconds(text: bytes | None) -> float:
    return float(text) if text and re.fullmatch(rb"[0-9]{1,10}(\.[0-9]*)?", text) else 0.0


connect = RedisRemote
