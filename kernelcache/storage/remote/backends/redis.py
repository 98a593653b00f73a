"""Redis or Valkey, alone or as a cluster: one hash for each kernel, with a field for each toolchain's build of it.

Under a `volatile-*` policy the server evicts only keys that have an expiry. So each hash gets one that never comes,
unless it is to be kept: it holds pins or revocations, or has a field that marks it as pinned.
"""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import redis
from redis.exceptions import ClusterDownError, NoPermissionError, RedisClusterException

from kernelcache.entries.key import HALF_ID, ID
from kernelcache.entries.run_entries import PIN_PREFIX, REVOCATIONS_PREFIX
from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Listed, Refusal, Remote, RemoteFault
from kernelcache.storage.remote.backends.redis_client import MAX_VALUE_BYTES, RedisClient
from kernelcache.support.blob import MAX_IN_MEMORY, Blob, Scratch

_TIME = ":time"
# The start of a mark's name, which ends with the second half of the id of a pin's part.
_MARK = b"pin:"
_EXPIRY_SECONDS = 50 * 365 * 86_400
# Redis has no command for a part of a hash's value.
_PART_SCRIPT = "return string.sub(redis.call('HGET', KEYS[1], ARGV[1]) or '', ARGV[2] + 1, ARGV[3])"


class RedisRemote(Remote):
    """A remote in Redis or Valkey."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        with self.faults():
            self._client = RedisClient(address, socket_timeout)

    def get(self, entry_id: str, *, use: bool = True, scratch: Scratch = None) -> Blob | None:
        """Returns a record, unchecked."""
        with self.faults():
            (data,) = self._client.each([("HGET", *self._place(entry_id))])
        return None if data is None else Blob(data)

    def read_part(self, entry_id: str, start: int, stop: int) -> bytes:
        """Returns some bytes of a record. A user who may not run scripts has to fetch all of it."""
        key, field = self._place(entry_id)
        with self.faults():
            try:
                return bytes(self._client.evaluate(_PART_SCRIPT, key, field, start, stop))
            except redis.ResponseError:
                (whole,) = self._client.each([("HGET", key, field)])
                return bytes((whole or b"")[start:stop])

    def put(self, entry_id: str, data: Blob, *, replace: bool = False) -> bool:
        """Stores a record, and returns whether it did."""
        if len(data) > MAX_VALUE_BYTES:
            raise self.fault(Refusal, "Redis takes no entry over 512 MiB")
        key, field = self._place(entry_id)
        with self.faults():
            if not replace and len(data) > MAX_IN_MEMORY and any(self._client.each([("HEXISTS", key, field)])):
                return False
            command = "HSET" if replace else "HSETNX"
            writes = [(command, key, field + _TIME, time.time()), (command, key, field, data.view())]
            _, is_new, fields = self._client.each([*writes, ("HKEYS", key)])
            if not _is_kept(key, fields):
                self._let_go([key])
        return replace or bool(is_new)

    def list(self, prefix: str = "") -> list[Listed]:
        """Lists every record, or those whose ids start with half an id or more."""
        with self.faults():
            halves = [prefix[:HALF_ID]] if prefix else [*self._first_halves()]
            fields = self._client.each([("HKEYS", self._place(half)[0]) for half in halves])
            ids = [
                entry_id
                for half, names in zip(halves, fields)
                for name in names
                if ID.fullmatch(entry_id := half + name.decode("latin-1")) and entry_id.startswith(prefix)
            ]
            places = [*map(self._place, ids)]
            sizes = self._client.each([("HSTRLEN", key, field) for key, field in places])
            times = self._client.each([("HGET", key, field + _TIME) for key, field in places])
        return [Listed(entry_id, size, _seconds(stored)) for entry_id, size, stored in zip(ids, sizes, times)]

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries."""
        with self.faults():
            self._client.each([("HDEL", key, field, field + _TIME) for key, field in map(self._place, entry_ids)])

    def sweep(self) -> None:
        """Drops the marks of pins that are gone, and gives an expiry to each hash that lacks one and is not kept."""
        with self.faults():
            keys = [self._place(half)[0] for half in self._first_halves()]
            fields = dict(zip(keys, self._client.each(("HKEYS", key) for key in keys)))
            # A part is written before its marks, so those of a pin that is being made are not dropped.
            (parts,) = self._client.each([("HKEYS", self._place(PIN_PREFIX)[0])])
            live = {_MARK + part for part in parts}
            stale = [(key, name) for key in keys for name in fields[key] if name.startswith(_MARK) and name not in live]
            self._client.each(("HDEL", key, name) for key, name in stale)
            self._let_go([key for key in keys if not _is_kept(key, live.intersection(fields[key]))])

    @contextmanager
    def holding(self, part_id: str, entry_ids: Collection[str]) -> Iterator[None]:
        """Goes round the upload of a pin's part. The server keeps these entries until a sweep finds the part gone."""
        keys, mark = {self._place(entry_id)[0] for entry_id in entry_ids}, _MARK + part_id[HALF_ID:].encode()
        # First of all, since a full server evicts something to make room for the pin itself.
        with self.faults():
            self._client.each(("PERSIST", key) for key in keys)
        yield
        with self.faults():
            self._client.each(command for key in keys for command in (("HSET", key, mark, ""), ("PERSIST", key)))

    def why_pins_may_go(self) -> str:
        """Names a policy under which the server, or a node of its cluster, evicts any key."""
        with self.faults():
            try:
                nodes = self._client.memory_of_nodes(self._place(PIN_PREFIX)[0])
            except redis.ResponseError:
                return ""
        for node in nodes:
            if node.get("maxmemory") and (policy := str(node.get("maxmemory_policy"))).startswith("allkeys"):
                return f"its maxmemory-policy is {policy}, which evicts pins and pinned entries too; set volatile-lru"
        return ""

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Tells a server that said no from one that is gone."""
        if isinstance(error, RedisClusterException) and error.__cause__:
            error = error.__cause__
        if isinstance(error, redis.AuthenticationError):
            return Refusal, "the password is missing or wrong; put it in the URL or in KERNELCACHE_REMOTE_TOKEN"
        is_refusal = isinstance(error, redis.ResponseError) and not isinstance(error, ClusterDownError)
        return Refusal if is_refusal else RemoteFault, super().cause(error)[1]

    def _let_go(self, keys: Sequence[str]) -> None:
        """Lets the server evict these hashes, but for any that has been pinned meanwhile."""
        # A user who may not set an expiry can still share entries.
        with suppress(NoPermissionError):
            commands = (command for key in keys for command in (("EXPIRE", key, _EXPIRY_SECONDS), ("HKEYS", key)))
            fields = self._client.each(commands)[1::2]
            self._client.each(("PERSIST", key) for key, names in zip(keys, fields) if _is_kept(key, names))

    def _place(self, entry_id: str) -> tuple[str, str]:
        """Names the hash and the field of a record."""
        return f"kernelcache:v{self.address.layout}:{entry_id[:HALF_ID]}", entry_id[HALF_ID:]

    def _first_halves(self) -> set[str]:
        pattern = self._place("")[0] + "[0-9a-f]" * HALF_ID
        halves = set[str]()
        with progress.bounded(self.socket_timeout):
            for key in self._client.hashes(pattern):
                before = len(halves)
                halves.add(key[-HALF_ID:].decode())
                progress.listed(before, len(halves))
        return halves


def _is_kept(key: str, fields: Iterable[bytes]) -> bool:
    return key.endswith((PIN_PREFIX, REVOCATIONS_PREFIX)) or any(name.startswith(_MARK) for name in fields)


def _seconds(text: bytes | None) -> float:
    return float(text) if text and re.fullmatch(rb"[0-9]{1,10}(\.[0-9]*)?", text) else 0.0


connect = RedisRemote
