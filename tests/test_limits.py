"""Small inputs that would unpack to gigabytes, or take for ever, are refused under a cap on memory and CPU time."""

import hashlib
import os
import resource
import threading
import zipfile
import zlib
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest
import xxhash
import zstandard

import kernelcache as kc
from kernelcache.entries import record
from kernelcache.entries.envelope import open_envelope
from kernelcache.entries.run_entries import list_key
from kernelcache.errors import Uncacheable
from kernelcache.events import report_file, report_reader
from kernelcache.integrations.launcher import arguments
from kernelcache.support.blob import Blob
from kernelcache.workflows.sharing import report_entries
from tests import processes
from tests.artifacts import entries_in, entry, key, packed, write_bundle
from tests.server.pages import event, report
from tests.servers import Service, connect

# What a process may take beyond what it has once it has started.
SPARE_BYTES, SPARE_SECONDS = 200 << 20, 20
CAPPED = f"""
import json, os, resource, sys
from click.testing import CliRunner
import kernelcache as kc
from kernelcache.cli.main import main
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + {SPARE_BYTES},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, ({SPARE_SECONDS},) * 2)

def refusal(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code, result.output
    return result.output
"""
ID = key("a").id


def capped(code, *args):
    return processes.run(code, *args, prelude=CAPPED, env={"MALLOC_ARENA_MAX": 1})


def array_of(item, count):
    return b"\xdd" + count.to_bytes(4) + item * count


def record_with(header, version=2):
    return msgpack.packb(["kernelcache", version, xxhash.xxh3_128_digest(header), None, header])


def index_with(body):
    return msgpack.packb(["kernelcache bundle", 2, xxhash.xxh3_128_digest(body), body])


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def bundle_with(path, record, method=zipfile.ZIP_DEFLATED):
    index = index_with(msgpack.packb({"entries": {ID: b""}}))
    return zipped(path, {"index": index, f"entries/{ID}.kce": record}, method)


def bad_headers():
    """Each with the word that names its fault."""
    return [
        (b"\x81\xa3key" + array_of(b"\x80", 10_000_000), "500,000 items"),
        (b"\x81\xa3key" + b"\x91" * 100_000 + b"\x80", "nested"),
        # Each array claims as many items as there are bytes.
        (b"\x81\xa3key" + (b"\xdd" + (400_000).to_bytes(4)) * 1000 + bytes(400_000), "cut short"),
    ]


def test_a_bundle_past_a_limit_costs_a_job_one_warning(folder, tmp_path):
    lying = zipped(tmp_path / "lying.kcb", {"index": bytes(250 << 20)})
    lying.write_bytes(lying.read_bytes().replace((250 << 20).to_bytes(4, "little"), (1000).to_bytes(4, "little")))
    crowded = zipped(tmp_path / "crowded.kcb", {"index": b""})
    member, directory, end = (data := crowded.read_bytes())[:-73], data[-73:-22], data[-22:]
    crowded.write_bytes(member + directory * 10**6 + end[:12] + (51 * 10**6).to_bytes(4, "little") + end[16:])
    causes = {
        zipped(tmp_path / "nils.kcb", {"index": array_of(b"\xc0", 175_000_000)}): "would unpack to over the limit",
        zipped(tmp_path / "maps.kcb", {"index": index_with(array_of(b"\x80", 8_000_000))}): "items",
        zipped(tmp_path / "deep.kcb", {"index": b"\x91" * 5000}): "nested",
        bundle_with(tmp_path / "zeros.kcb", bytes(50 << 20)): "would unpack to over the limit",
        bundle_with(tmp_path / "bzip2.kcb", packed(entry("a")), zipfile.ZIP_BZIP2): "deflate",
        lying: "CRC",
        crowded: "directory is over the limit",
    }
    for number, (header, cause) in enumerate(bad_headers()):
        causes[bundle_with(tmp_path / f"{number}.kcb", record_with(header), zipfile.ZIP_STORED)] = cause
    code = """
        key = kc.Key({"source": "a"}, "sm_90", "nvrtc 13.0.88")
        for path in sys.argv[1:]:
            assert kc.Cache(path + ".store", bundles=path).get_or_compile(key, lambda: b"built").binary == b"built"
    """
    warnings = capped(code, *causes)[1].splitlines()
    for warning, cause in zip(warnings, causes.values(), strict=True):
        assert cause in warning


def unfilled(stored, monkeypatch):
    """The record of an entry, as a writer that knows no limit on unpacking makes it."""
    with monkeypatch.context() as patch:
        patch.setattr(record, "_UNPACKED_BYTES", record.MAX_ENTRY_BYTES)
        return packed(stored)


def test_a_small_record_does_not_unpack_to_much_but_a_real_entry_of_zeros_is_kept(folder, tmp_path, monkeypatch):
    zeros = kc.Entry(key("a"), bytes(300 << 20))
    small, filled = unfilled(zeros, monkeypatch), packed(zeros)
    connect(tmp_path / "small").put(ID, small)
    # A bundle's compression must not multiply the record's.
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "shake_128", lambda: SimpleNamespace(digest=bytes))
        bundle_with(tmp_path / "twice.kcb", packed(zeros))
    bundle_with(tmp_path / "filled.kcb", filled)
    code = """
        key, place = kc.Key({"source": "a"}, "sm_90", "nvrtc 13.0.88"), sys.argv[1]
        for number, tier in enumerate([{"remote": f"{place}/small"}, {"bundles": f"{place}/twice.kcb"}]):
            assert kc.Cache(f"{place}/{number}", **tier).get_or_compile(key, lambda: b"built").binary == b"built"
        kc.Cache(bundles=f"{place}/filled.kcb").get(key).write_to(os.devnull)
    """
    assert capped(code, tmp_path)[1].count("would unpack to over the limit") == 2
    assert zstandard.decompress(filled[open_envelope(Blob(filled)).end :]) == zeros.binary


def test_the_service_refuses_a_record_past_a_limit(tmp_path):
    def peak():
        return int(Path(f"/proc/{service.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10

    with Service(tmp_path / "server") as service:
        resource.prlimit(service.process.pid, resource.RLIMIT_CPU, (SPARE_SECONDS,) * 2)
        before = peak()
        for version in (1, 2):
            for header, cause in bad_headers():
                status, body, _ = service.request("PUT", f"/v2/entries/{ID}", record_with(header, version))
                assert (status, cause in body.decode()) == (400, True)
        assert peak() - before < SPARE_BYTES
        assert service.request("PUT", f"/v2/entries/{ID}", packed(entry("a")))[0] == 201


def test_a_config_file_past_a_limit_is_refused(folder, tmp_path):
    causes = {
        f"max_size = {'9' * 5000}": "digits",
        f"max_size = 0x{'f' * 5000}": "digits",
        f"max_wait = '{'9' * 500_000}!'": "4,096 characters",
        'directory = "~a\\u0000b"': "NUL",
        'bundles = ["a\\u0000"]': "NUL",
        "a" + ".a" * 40_000 + " = 1": "32 parts",
        "[a" + " . 'a'.\"a\"" * 20_000 + "]": "32 parts",
        "".join(f"[k{number}{'.a' * 30}]\n" for number in range(14_000)): "dots and brackets",
        "strict = " + "[" * 40_000: "nested",
        "".join(f"k{number} = 1\n" for number in range(80_000)): "k0 is not a key",
    }
    for number, text in enumerate(causes):
        (tmp_path / f"{number}.toml").write_text(text)
    code = """
        refusals = []
        for os.environ["KERNELCACHE_CONFIG"] in sys.argv[1:]:
            assert kc.Cache().get_or_compile(kc.Key({}), lambda: b"built").binary == b"built"
            refusals.append(refusal("ls"))
        print(json.dumps(refusals))
    """
    refusals, warnings = capped(code, *(tmp_path / f"{number}.toml" for number in range(len(causes))))
    for refusal, warning, cause in zip(refusals, warnings.splitlines(), causes.values(), strict=True):
        assert cause in refusal
        assert cause in warning
        assert len(warning) < 2000


def test_a_report_past_a_limit_is_refused(folder, tmp_path):
    causes = {"items": b"[" + b"{}," * 10_000_000 + b"0]", "levels": b'{"a":' * 100_000, "MiB": b" " * (65 << 20)}
    for cause, data in causes.items():
        (tmp_path / f"{len(cause)}.json").write_bytes(data)
    code = 'print(json.dumps([refusal("report", path) for path in sys.argv[1:]]))'
    refusals = capped(code, *(tmp_path / f"{len(cause)}.json" for cause in causes))[0]
    for refusal, cause in zip(refusals, causes, strict=True):
        assert cause in refusal


def test_records_reports_and_lists_in_a_remote_are_held_to_the_limits(folder, tmp_path, monkeypatch):
    remote = connect(url := str(tmp_path / "remote"))
    for number, (header, _) in enumerate(bad_headers()):
        remote.put(key(number).id, record_with(header))
    crowded = zlib.compress(b"[" + b"{}," * 10_000_000 + b"0]", 1)
    for each in (
        entry("sound"),
        replace(report_entries.entry_for(report("crowded")), binary=crowded),
        replace(report_entries.entry_for(report("long")), binary=bytes(250 << 20)),
        kc.Entry(list_key("job", "any"), array_of(b"\x80", 1_000_000), role="memo"),
    ):
        remote.put(each.id, packed(each))
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")
    code = """
        assert "1,000,000 items" in refusal("report", "--remote", "crowded")
        assert "64 MiB" in refusal("report", "--remote", "long")
        assert "100,001 items" in CliRunner().invoke(main, ["pull", "--job", "job"], catch_exceptions=False).output
        rows = json.loads(CliRunner().invoke(main, ["ls", "--remote", "--json"], catch_exceptions=False).stdout)
        print(json.dumps(sorted(row["name"] for row in rows)))
    """
    assert capped(code)[0] == ["", "", "", "sound"]


def test_a_listing_past_the_limits_is_a_fault_of_the_remote():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.send_header("kernelcache-format", "2"), self.end_headers()
            self.wfile.write(bodies.pop())

    bodies = [b"[" * 100 + b" " * 1000, b"[" + b"{}," * 10_000_000 + b"0]"]
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        code = 'print(json.dumps([refusal("ls", "--remote", sys.argv[1]) for _ in range(2)]))'
        try:
            refusals = capped(code, f"http://127.0.0.1:{server.server_port}")[0]
        finally:
            server.shutdown()
    assert ("items" in refusals[0], "levels" in refusals[1]) == (True, True)


def test_masking_takes_time_in_proportion_to_the_text():
    code = """
        from kernelcache.support.masking import masked
        for piece in ("key=", "token", "TOKEN=(", 'key="', "-DTOKEN= ", "://a:", "eyJ-", "sk-", "key=1.", 'key=\"\"\"'):
            masked(piece * 20_000)
        for piece in ("SECRET=i8[]", "TOKEN=***,", chr(92) + '"'):
            masked("TOKEN=" + piece * 30_000)
        print(json.dumps(masked("key " * 50_000 + "SECRET=hunter2")[-10:]))
    """
    assert capped(code)[0] == "SECRET=***"


def test_response_files_are_bounded_and_a_pipe_is_left_to_the_compiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for level in range(12):
        Path(str(level)).write_text(f"@{level + 1} " * 10 if level < 11 else "-O1")
    os.mkfifo("pipe")
    for name, cause in (("0", "over the limit"), ("pipe", "not a plain file"), ("/dev/zero", "not a plain file")):
        with pytest.raises(Uncacheable, match=cause):
            arguments.parse(["gcc", "-c", "a.c", f"@{name}"])


def test_what_would_be_refused_is_not_written(folder, caplog, monkeypatch):
    fitting, crowded = (kc.Entry(key(n), b"", recipe=kc.Recipe("mine", 1, {"x": [0] * n})) for n in (499_000, 500_000))
    for each in (fitting, crowded):
        kc.Cache().insert(each)
    assert (fitting.key in kc.Cache(), crowded.key in kc.Cache()) == (True, False)
    assert "500,000 items" in caplog.text

    monkeypatch.setattr(report_file, "MAX_BYTES", 1 << 20)
    long = report("job", *(event("k", seconds=number, reason="[{," * 1000) for number in range(1000)))
    read = report_reader.read_report(report_file.report_bytes(long))
    assert (len(read.events) + read.events_left_out, read.totals) == (1000, long.totals)
    assert read.events[-1] == long.events[-1]


def test_a_bundle_that_another_tool_has_compressed_opens(tmp_path):
    entries = sorted((entry(number, size=0) for number in range(1200)), key=lambda each: each.id)
    write_bundle(tmp_path / "a.kcb", entries)
    with zipfile.ZipFile(tmp_path / "a.kcb") as archive:
        zipped(tmp_path / "b.kcb", {name: archive.read(name) for name in archive.namelist()})
    assert entries_in(tmp_path / "b.kcb") == entries
