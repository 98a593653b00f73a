"""The stored format: what cache_schema.md says, and what the decoder does with anything else."""

import msgpack
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelcache as kc
from examples.read_store import read_store
from kernelcache.entries import record
from kernelcache.entries.entry import Recipe
from kernelcache.errors import DamagedRecord
from kernelcache.settings.folder import choose_folder
from kernelcache.storage.local.opening import store_in
from kernelcache.support.blob import Blob
from tests.artifacts import entry, key, noise, packed, packed_by_0_2, unpacked
from tests.processes import ROOT

ENTRY = kc.Entry(
    key("a"),
    b"\x7fELF" + bytes(range(60)),
    name="é",
    files={"kernel.cu": b"void k() {}"},
    recipe=Recipe("graph", 1, {"rank": 2}),
    lowered_names={"k<float>": "_Z1k"},
    labels={"source": "x"},
    log="warning",
    compile_seconds=0.25,
    created=1.5e9,
    origin="mylib",
    details={"tile": "128"},
)
RECORD = packed(ENTRY)
OLD_RECORD = packed_by_0_2(ENTRY)
LARGE = kc.Entry(key("a"), bytes(300_000), files={"empty": b"", "noise": noise(1000)})


def taken_apart(data):
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    _, version, _, _, header = unpacker.unpack()
    return version, msgpack.unpackb(header), data[unpacker.tell() :]


def put_together(version, header, files):
    header = msgpack.packb(header)
    return msgpack.packb(["kernelcache", version, xxhash.xxh3_128_digest(header), None, header]) + files


def rejects_or_returns_the_original(data, original=RECORD):
    try:
        decoded = unpacked(data, ENTRY.id)
    except DamagedRecord:
        return True
    return packed(decoded) == packed(unpacked(original, ENTRY.id))


def test_a_record_round_trips():
    decoded = unpacked(RECORD, ENTRY.id)
    assert decoded == ENTRY
    assert (decoded.recipe, decoded.created, decoded.compile_seconds) == (
        ENTRY.recipe,
        1.5e9,
        0.25,
    )
    assert (decoded.origin, decoded.details, decoded.role) == ("mylib", {"tile": "128"}, "kernel")


@pytest.mark.parametrize("data", [RECORD, OLD_RECORD, packed(LARGE)], ids=["plain", "version 1", "compressed"])
def test_every_flipped_bit_and_every_truncation(data):
    for position in range(len(data)):
        assert rejects_or_returns_the_original(data[:position], data)
        for bit in range(8):
            flipped = bytearray(data)
            flipped[position] ^= 1 << bit
            assert rejects_or_returns_the_original(bytes(flipped), data)


def test_a_newer_format_is_refused():
    with pytest.raises(DamagedRecord, match="format version up to 2"):
        unpacked(put_together(3, *taken_apart(RECORD)[1:]), ENTRY.id)


def test_small_entries_are_plain_and_others_compressed():
    assert RECORD.endswith(ENTRY.binary + ENTRY.files["kernel.cu"])
    assert len(packed(LARGE)) < 2000
    assert unpacked(packed(LARGE), LARGE.id) == LARGE


@pytest.mark.parametrize(
    ("size", "cause"),
    [(10, "its stated size"), (300_001, "its stated size"), (9 << 30, "limit of 8 GiB"), (-1, "wrong")],
)
def test_a_file_never_unpacks_to_another_size_than_its_header_states(size, cause):
    version, header, files = taken_apart(packed(LARGE))
    header["files"][0][1] = size
    with pytest.raises(DamagedRecord, match=cause):
        unpacked(put_together(version, header, files), LARGE.id)


def test_the_example_reader_reads_a_real_store(folder):
    schema = (ROOT / "cache_schema.md").read_text()
    large = kc.Entry(key("large"), bytes(300_000))
    entries = [*map(kc.Cache().insert, (ENTRY, large)), *kc.jit(np.exp).compile(np.ones(3), target="sm_90").entries]
    old = record.decode(Blob(packed_by_0_2(entry("old"))), key("old").id)
    entries.append(store_in(choose_folder(str(folder))).put(old, 10**9).record.entry)
    assert {entry_id: files["binary"] for entry_id, _, files in read_store(folder)} == {
        each.id: each.binary for each in entries
    }
    assert kc.Key({"source": "a"}, "sm_90", "nvrtc 13.0.88").id in schema


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.data(), st.sampled_from([RECORD, OLD_RECORD]))
def test_a_well_checksummed_header_of_another_shape_never_crashes_the_decoder(data, original):
    version, header, files = taken_apart(original)
    place = header
    name = data.draw(st.sampled_from(sorted(place)))
    while isinstance(place[name], dict) and data.draw(st.booleans()):
        place, name = place[name], data.draw(st.sampled_from(sorted(place[name])))
    place[name] = data.draw(VALUES)
    try:
        decoded = unpacked(put_together(version, header, files), ENTRY.id)
    except DamagedRecord:
        return
    assert decoded.key == ENTRY.key
    assert isinstance(decoded.binary, bytes)
    assert isinstance(decoded.name, str)
    assert decoded.recipe is None or (isinstance(decoded.recipe.kind, str) and isinstance(decoded.recipe.version, int))
