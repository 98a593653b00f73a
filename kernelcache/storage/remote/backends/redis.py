"""Redis or Valkey, alone or as a cluster: one hash for each kernel, with a field for each toolchain's build of it."""

import re
import time
from collections.abc import Collection

import redis
from redis.exceptions import ClusterDownError, RedisClusterException

from kernelcache.entries.key import HALF_ID
from kernelcache.entries.versions import FORMAT_VERSION, VERSIONS
from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.names import ID
from kernelcache.storage.remote.backends.redis_client import MAX_VALUE_BYTES, RedisClient
from kernelcache.support.blob import MAX_IN_MEMORY, Blob, Scratch

_TIME = ":time"
# Redis has no command for a part of a hash's value.
_PART_SCRIPT = "return string.sub(redis.call('HGET', KEYS[1], ARGV[1]) or '', ARGV[2] + 1, ARGV[3])"


class RedisRemote(Remote):
    """A remote in Redis or Valkey."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        with self.faults():
            self._client = RedisClient(address, socket_timeout)

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked. It asks for every version in one round trip."""
        with self.faults():
            found = self._client.each([("HGET", *_place(entry_id, version)) for version in VERSIONS])
        return next((Blob(data) for data in found if data is not None), None)

    def read_part(self, entry_id: str, version: int, start: int, stop: int) -> bytes:
        """Returns some bytes of a record. A user who may not run scripts has to fetch all of it."""
        key, field = _place(entry_id, version)
        with self.faults():
            try:
                return bytes(self._client.evaluate(_PART_SCRIPT, key, field, start, stop))
            except redis.ResponseError:
                (whole,) = self._client.each([("HGET", key, field)])
                return bytes((whole or b"")[start:stop])

    def put(self, entry_id: str, data: Blob, *, version: int = FORMAT_VERSION, replace: bool = False) -> bool:
        """Stores a record, and returns whether it did."""
        if len(data) > MAX_VALUE_BYTES:
            raise self.fault(Refusal, "Redis takes no entry over 512 MiB")
        key, field = _place(entry_id, version)
        with self.faults():
            if not replace and len(data) > MAX_IN_MEMORY and any(self._client.each([("HEXISTS", key, field)])):
                return False
            command = "HSET" if replace else "HSETNX"
            writes = [(command, key, field + _TIME, time.time()), (command, key, field, data.view())]
            _, is_new = self._client.each(writes)
        return replace or bool(is_new)

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists every record, or those whose ids start with half an id or more."""
        with self.faults():
            if prefix:
                hashes = [(version, prefix[:HALF_ID]) for version in VERSIONS]
            else:
                hashes = [(version, half) for version in VERSIONS for half in self._first_halves(version)]
            fields = self._client.each([("HKEYS", _place(half, version)[0]) for version, half in hashes])
            found = [
                (entry_id, version)
                for (version, half), names in zip(hashes, fields)
                for name in names
                if ID.fullmatch(entry_id := half + name.decode("latin-1")) and entry_id.startswith(prefix)
            ]
            places = [_place(*each) for each in found]
            sizes = self._client.each([("HSTRLEN", key, field) for key, field in places])
            times = self._client.each([("HGET", key, field + _TIME) for key, field in places])
        return [Listed(each[0], size, _seconds(stored), each[1]) for each, size, stored in zip(found, sizes, times)]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries, in every version."""
        places = [_place(entry_id, version) for entry_id in entry_ids for version in VERSIONS]
        with self.faults():
            self._client.each([("HDEL", key, field, field + _TIME) for key, field in places])

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Tells a server that said no from one that is gone."""
        if isinstance(error, RedisClusterException) and error.__cause__:
            error = error.__cause__
        if isinstance(error, redis.AuthenticationError):
            return Refusal, "the password is missing or wrong; put it in the URL or in KERNELCACHE_REMOTE_TOKEN"
        is_refusal = isinstance(error, redis.ResponseError) and not isinstance(error, ClusterDownError)
        return Refusal if is_refusal else RemoteFault, super().cause(error)[1]

    def _first_halves(self, version: int) -> set[str]:
        pattern = _place("", version)[0] + "[0-9a-f]" * HALF_ID
        halves, listing = set(), progress.Listing(self.socket_timeout)
        with listing.watching():
            for key in self._client.hashes(pattern):
                halves.add(key[-HALF_ID:].decode())
                listing.entries = len(halves)
        return halves


def _place(entry_id: str, version: int) -> tuple[str, str]:
    """Names the hash and the field of a record."""
    return f"kernelcache:v{version}:{entry_id[:HALF_ID]}", entry_id[HALF_ID:]


def _seconds(text: bytes | None) -> float:
    return float(text) if text and re.fullmatch(rb"[0-9]{1,10}(\.[0-9]*)?", text) else 0.0


connect = RedisRemote
