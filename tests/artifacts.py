"""Entries that need no compiler, and ways to get at a store from outside."""

import dataclasses
import random
import sqlite3
from contextlib import closing

import msgpack
import xxhash

import kernelcache as kc
from kernelcache.entries import record
from kernelcache.storage import bundle
from kernelcache.support.blob import Blob

# For child processes, which define the same helpers.
SOURCE = """
def key(name, target="sm_90", toolchain="nvrtc 13.0.88"):
    return kc.Key({"source": str(name)}, target, toolchain)

def binary(name, size=1000):
    return f"<{name}>".encode().ljust(size, b"=")

def entry(name, size=1000, **options):
    return kc.Entry(key(name, **options), binary(name, size), name=str(name))
"""
_helpers = {"kc": kc}
exec(SOURCE, _helpers)
key, binary, entry = (_helpers[name] for name in ("key", "binary", "entry"))


def packed(entry):
    """The bytes of an entry's record."""
    return record.encode(entry).data.read()


def unpacked(data, entry_id):
    return record.decode(Blob(data), entry_id).entry


def taken_apart(data):
    """The five fields of a record's envelope, and the files that follow."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    return *unpacker.unpack(), data[unpacker.tell() :]


def with_binary(file, entry_id, data):
    """Gives the record in a file another binary, and leaves it sound."""
    file.write_bytes(packed(dataclasses.replace(unpacked(file.read_bytes(), entry_id), binary=data)))


def write_bundle(path, entries):
    return bundle.write_bundle(path, map(record.encode, entries))


def entries_in(path):
    return [each.entry for each in bundle.Bundle(path).records()]


def noise(size, seed=0):
    """Bytes that do not compress."""
    return random.Random(seed).randbytes(size)


def store_of(folder):
    return folder / "kc-v2" / "store"


def sql(folder, statement, *parameters):
    with closing(sqlite3.connect(store_of(folder) / "cache.db", isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


def record_file(folder, entry_id):
    ((name,),) = sql(folder, "SELECT filename FROM Cache WHERE key = ?", entry_id)
    return store_of(folder) / name


def record_files(folder):
    return sorted(store_of(folder).glob("*/*.kce"))


def snapshot(folder):
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def packed_by_0_2(stored):
    """With the files in the middle of the header, where that release put them."""
    meta = {name: getattr(stored, name) for name in ("name", "built_for", "created", "compile_seconds")}
    body = msgpack.packb(
        {
            "key": {"parts": dict(stored.key.parts), "target": stored.key.target, "toolchain": stored.toolchain},
            "files": {"binary": stored.binary, **stored.files},
            "recipe": stored.recipe and stored.recipe._asdict(),
            "meta": meta | {"labels": dict(stored.labels), "lowered_names": dict(stored.lowered_names)},
            "log": stored.log,
        }
    )
    return msgpack.packb(["kernelcache", 1, xxhash.xxh3_128_digest(body), None, body])
