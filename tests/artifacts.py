"""Entries that need no compiler, and ways to get at a store from outside."""

import sqlite3
from contextlib import closing

import kernelcache as kc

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


def store_of(folder):
    return folder / "kc-v1" / "store"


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
