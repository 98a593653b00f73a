"""Reads the entries of a store without kernelcache, as cache_schema.md specifies them."""

import pathlib
import re
import sqlite3

import msgpack
import xxhash
import zstandard


def H(*texts):
    return xxhash.xxh3_128_hexdigest(b"".join(len(t.encode()).to_bytes(8, "little") + t.encode() for t in texts))


def read_store(folder):
    store = pathlib.Path(folder).resolve() / "kc-v2" / "store"
    database = sqlite3.connect((store / "cache.db").as_uri() + "?mode=ro", uri=True)
    rows = database.execute("SELECT key, filename FROM Cache WHERE raw = 1 AND mode = 2").fetchall()
    database.close()
    for entry_id, name in rows:
        assert re.fullmatch(r"[0-9a-f]{2}/[0-9a-f]{32}\.kce", name)
        with open(store / name, "rb") as file:
            record = msgpack.Unpacker(file, max_buffer_size=0)
            magic, version, checksum, _, packed = record.unpack()
            assert (magic, checksum) == ("kernelcache", xxhash.xxh3_128_digest(packed))
            assert version in (1, 2)
            header = msgpack.unpackb(packed)
            files = header["files"]
            if version == 2:
                files = {name: record.read_bytes(stored) for name, _, stored in files}
                assert header["checksum"] == xxhash.xxh3_128_digest(b"".join(files.values()))
        if header.get("compression") == "zstd":
            files = {name: zstandard.decompress(frame) for name, frame in files.items()}
        key = header["key"]
        parts = [text for pair in sorted(key["parts"].items()) for text in pair]
        whole = H(key["target"], *parts) + H(key["toolchain"])
        assert entry_id == (whole[:48] + H(key["sibling"])[:16] if "sibling" in key else whole)
        yield entry_id, header, files
