"""The stored format: what cache_schema.md says, and what the decoder does with anything else."""

import re

import msgpack
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelcache as kc
from kernelcache.entries import record
from kernelcache.entries.entry import Recipe
from tests.artifacts import key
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
)
RECORD = record.encode(ENTRY)
POSITIONS = st.integers(0, len(RECORD))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def rejects_or_returns_the_original(data):
    try:
        decoded = record.decode(data, ENTRY.id)
    except record.DamagedRecord:
        return True
    return record.encode(decoded) == RECORD


def test_a_record_round_trips():
    decoded = record.decode(RECORD, ENTRY.id)
    assert decoded == ENTRY
    assert (decoded.recipe, decoded.created, decoded.compile_seconds) == (
        ENTRY.recipe,
        1.5e9,
        0.25,
    )


@settings(max_examples=2000)
@given(st.lists(st.tuples(POSITIONS, st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=4))
def test_a_mutated_record_is_rejected_or_is_the_original(edits):
    data = bytearray(RECORD)
    for start, length, replacement in edits:
        data[start : start + length] = replacement
    assert rejects_or_returns_the_original(bytes(data))


def test_every_flipped_bit_and_every_truncation():
    for position in range(len(RECORD)):
        assert rejects_or_returns_the_original(RECORD[:position])
        for bit in range(8):
            flipped = bytearray(RECORD)
            flipped[position] ^= 1 << bit
            assert rejects_or_returns_the_original(bytes(flipped))


@settings(max_examples=500)
@given(st.data())
def test_a_well_checksummed_body_of_another_shape_never_crashes_the_decoder(data):
    body = place = msgpack.unpackb(msgpack.unpackb(RECORD)[4])
    name = data.draw(st.sampled_from(sorted(place)))
    while isinstance(place[name], dict) and data.draw(st.booleans()):
        place, name = place[name], data.draw(st.sampled_from(sorted(place[name])))
    place[name] = data.draw(VALUES)
    packed = msgpack.packb(body)
    try:
        decoded = record.decode(
            msgpack.packb(["kernelcache", 1, xxhash.xxh3_128_digest(packed), None, packed]), ENTRY.id
        )
    except record.DamagedRecord:
        return
    assert decoded.key == ENTRY.key
    assert isinstance(decoded.binary, bytes)
    assert isinstance(decoded.name, str)
    assert decoded.recipe is None or (isinstance(decoded.recipe.kind, str) and isinstance(decoded.recipe.version, int))


def test_a_newer_format_is_refused():
    envelope = msgpack.unpackb(RECORD)
    with pytest.raises(record.DamagedRecord, match="format version 1"):
        record.decode(msgpack.packb([envelope[0], 2, *envelope[2:]]), ENTRY.id)


def test_the_reader_in_the_schema_reads_a_real_store(folder):
    schema = (ROOT / "cache_schema.md").read_text()
    scope = {}
    exec(re.search(r"```python\n(.*?)```", schema, re.DOTALL)[1], scope)
    entries = [kc.Cache().insert(ENTRY), *kc.jit(np.exp).compile(np.ones(3), target="sm_90").entries]
    assert {entry_id: body["files"]["binary"] for entry_id, body in scope["read_store"](folder)} == {
        each.id: each.binary for each in entries
    }
    assert kc.Key({"source": "a"}, "sm_90", "nvrtc 13.0.88").id in schema
