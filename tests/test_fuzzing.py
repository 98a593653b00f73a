"""The parsers that we wrote, on seeded random input: each gives a result, or the one error that its callers expect."""

import copy
import io
import os
import random
import shutil
import subprocess
import zipfile
from contextlib import suppress

import msgpack
import pytest
import xxhash

import kernelcache as kc
from kernelcache.compilers.nvrtc.options import parse_options
from kernelcache.entries import record
from kernelcache.entries.envelope import open_envelope
from kernelcache.entries.index_row import decode_index, encode_index
from kernelcache.errors import DamagedRecord, Uncacheable
from kernelcache.integrations.launcher import arguments, depfile, options
from kernelcache.integrations.launcher.command import Dependencies
from kernelcache.settings.settings import SETTINGS, read_settings
from kernelcache.storage import bundle_table
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.remote.headers import read_description
from kernelcache.support.blob import Blob
from kernelcache.workflows.explaining.describe import describe, resources_of
from tests.artifacts import entry, key, packed, packed_by_0_2, write_bundle
from tests.processes import require

ODD_VALUES = (
    None,
    True,
    -1,
    0,
    2**64 - 1,
    1e300,
    float("nan"),
    "",
    "zstd",
    "../x",
    b"",
    b"\xff",
    [],
    [[]],
    {},
    {"": 0},
)
SAMPLE = kc.Entry(
    key("a"),
    b"binary",
    name="a",
    files={"k.cu": b"source"},
    recipe=kc.Recipe("cuda source", 1, {"source": b"text", "headers": {"a.h": b""}}),
    labels={"source": "label"},
    details={"detail": "text"},
    created=1e9,
)


@pytest.fixture
def rng():
    return random.Random(23)


def with_other_bytes(data, rng):
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(changed) + 1)
        changed[at : at + rng.choice((0, 1, 1, 1, 4, 50))] = rng.choice((b"", rng.randbytes(1), b"\xff" * 4, b"\xdd"))
    return bytes(changed)


def with_another_value(data, rng):
    """Replaces or drops one value, at any depth, of some MessagePack."""
    holder = top = [msgpack.unpackb(data)]
    place = 0
    while isinstance(inner := holder[place], dict | list) and inner and rng.random() < 0.85:
        holder, place = inner, rng.choice([*inner] if isinstance(inner, dict) else range(len(inner)))
    holder[place] = copy.deepcopy(rng.choice(ODD_VALUES))
    if holder is not top and rng.random() < 0.2:
        del holder[place]
    return msgpack.packb(top[0])


def mutated(data, rng):
    return rng.choice((with_other_bytes, with_another_value))(data, rng)


@pytest.mark.parametrize("pack", [packed, packed_by_0_2])
def test_records(rng, pack):
    sound, outcomes = pack(SAMPLE), set()
    envelope = open_envelope(Blob(sound))
    for _ in range(1500):
        with suppress(DamagedRecord):
            assert record.decode(Blob(with_other_bytes(sound, rng)), SAMPLE.id).entry == SAMPLE
        # With a right checksum, so that the parser gets further.
        header = mutated(sound[envelope.start : envelope.end], rng)
        data = msgpack.packb(["kernelcache", envelope.version, xxhash.xxh3_128_digest(header), None, header])
        data += sound[envelope.end :]
        with suppress(DamagedRecord):
            assert read_description(lambda start, stop, data=data: data[start:stop], SAMPLE.id).id == SAMPLE.id
        try:
            found = record.decode(Blob(data), SAMPLE.id).entry
        except DamagedRecord:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert (describe(found).facts["id"], resources_of(found)) == (SAMPLE.id, [])
            assert decode_index(encode_index(found), found.id, 0, 0).name == found.name
            assert isinstance(found.binary, bytes)
            assert not found.recipe or isinstance(found.recipe.kind, str)
    assert outcomes == {"refused", "read"}


def test_index_rows(rng):
    sound = encode_index(SAMPLE)
    for _ in range(2000):
        row = decode_index(mutated(sound, rng), SAMPLE.id, 1, 1.0)
        assert all(isinstance(text, str) for text in (row.name, row.target, *row.parts.values(), *row.labels))


def use_bundle(path, entries):
    """Reads a bundle in every way, and returns how many entries it gave. None may be a wrong one."""
    bundle, count = Bundle(path), 0
    for row in (*bundle.rows(), *bundle.rows_near(decode_index(encode_index(SAMPLE), SAMPLE.id, 1, 0))):
        assert isinstance(row.name, str)
    for each in entries:
        with suppress(DamagedRecord):
            if found := bundle.get(each.id):
                assert found.entry == each
                count += 1
    return count


@pytest.mark.parametrize("part", ["file", "index", "table"])
def test_bundles(rng, tmp_path, monkeypatch, part):
    monkeypatch.setattr(bundle_table, "MIN_ENTRIES", 1 if part == "table" else 1000)
    entries = sorted((entry(name, size=10) for name in "abcd"), key=lambda each: each.id)
    write_bundle(path := tmp_path / "a.kcb", entries)
    sound, counts = path.read_bytes(), set()
    with zipfile.ZipFile(io.BytesIO(sound)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(500):
        if part == "file":
            path.write_bytes(with_other_bytes(sound, rng))
        elif part == "index":
            magic, version, _, body = msgpack.unpackb(members["index"])
            index = msgpack.packb([magic, version, xxhash.xxh3_128_digest(body := mutated(body, rng)), body])
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in (members | {"index": index}).items():
                    archive.writestr(name, data)
        else:
            table = members["table"]
            header, columns = table[4 : 4 + table[0]], table[4 + table[0] :]
            if rng.random() < 0.5:
                header = mutated(header, rng)
            else:
                columns = with_other_bytes(columns, rng)
            table = len(header).to_bytes(4, "little") + header + columns
            path.write_bytes(sound + table + bundle_table.comment_for(table, len(sound), len(sound) + len(table)))
        try:
            counts.add(use_bundle(path, entries))
        except kc.BundleError:
            counts.add(0)
    assert len(entries) in counts
    assert len(counts) > 1


def odd_names(rng, count):
    marks = [*"ab $#:%é\t\\", "\udcff", "\\ ", "$$"]
    return list({f"h{''.join(rng.choices(marks, k=rng.randint(0, 5)))}.h": None for _ in range(count)})


def test_depfiles(rng, tmp_path):
    path = str(tmp_path / "a.d")
    for _ in range(500):
        names = odd_names(rng, 4)
        depfile.write(Dependencies(path, [depfile.TARGET], True, False), names)
        assert depfile.read(path) == names
        with open(path, "r+b") as file:
            noise = with_other_bytes(file.read(), rng)
            file.seek(0), file.write(noise)
        assert all(depfile.read(path))


def test_depfiles_that_gcc_wrote(rng, tmp_path):
    require(shutil.which("gcc"), "gcc is not installed")
    for name in (names := odd_names(rng, 200)):
        (tmp_path / name).touch()
    (tmp_path / "a.c").write_bytes(os.fsencode("".join(f'#include "{name}"\n' for name in names)))
    subprocess.run(["gcc", "-MM", "-MT", depfile.TARGET, "-MF", "a.d", "a.c"], cwd=tmp_path, check=True)
    assert depfile.read(str(tmp_path / "a.d")) == ["a.c", *names]


def odd_words(rng, names):
    values = ["", "=", "x", "a.c", "b.cu", "-", "a,b", "'", "\\", "@rsp", "@none", "-o", "-x", "-I-", "é\udcff", "c++"]
    pieces = (names, names, values)
    return [
        rng.choice(rng.choice(pieces)) + rng.choice(("", "", "=")) * (joins := rng.random() < 0.4) + joins * value
        for value in rng.choices(values, k=rng.randint(0, 5))
    ]


@pytest.mark.parametrize("compiler", ["gcc", "nvcc"])
def test_a_compilers_command_line(rng, tmp_path, monkeypatch, compiler):
    monkeypatch.chdir(tmp_path)
    names = sorted({*options.GCC_JOINED, *options.GCC_VALUED, *options.NVCC_VALUED, *options.NVCC_SHORT_NAMES})
    names += ["-MD", "-MMD", "-MP", "-Xcompiler", "-Xcompiler", "-optf", "-Wp,", "-c"]
    parsed = 0
    for _ in range(2000):
        (tmp_path / "rsp").write_bytes(os.fsencode(" ".join(odd_words(rng, names))))
        monkeypatch.setenv("NVCC_APPEND_FLAGS", " ".join(odd_words(rng, names)[:1]) if rng.random() < 0.2 else "")
        with suppress(Uncacheable):
            if command := arguments.parse([compiler, "-c", "a.c", *odd_words(rng, names)]):
                assert command.source == "a.c"
                parsed += 1
    assert parsed > 200


def test_the_options_of_nvrtc(rng):
    names = ["-I", "--include-path", "-include", "--pre-include", "-arch", "-D", "-U", "--define-macro", "--pch", " "]
    for _ in range(3000):
        try:
            first = parse_options(odd_words(rng, names))
        except kc.ArgumentError:
            continue
        # What NVRTC is given means what the user's options did.
        assert parse_options(first.for_nvrtc())[:2] == first[:2]


def test_config_files(rng, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_CONFIG", str(path := tmp_path / "a.toml"))
    values = ["1", "-1", "inf", "nan", "1e999", "true", "2020-01-01", "[]", "[[]]", "[1]", "{}", "''", "'~none/x'"]
    values += ['"\\u0000"', "'file:///%00'", "'s3://'", "'http://[::'", "'1e9'", "'٣GB'", "'kc-public-é'", "['']"]
    for _ in range(1000):
        data = f"max_wait = 7\n{rng.choice([*SETTINGS])} = {rng.choice(values)}".encode()
        path.write_bytes(with_other_bytes(data, rng) if rng.random() < 0.2 else data)
        settings = read_settings()
        assert not (settings.problems and "file" in settings.origins.values())
