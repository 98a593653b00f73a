import os
import pty
import subprocess
import sys
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kernelcache as kc
from kernelcache.entries.selection import short_ids
from kernelcache.events.counters import COUNTERS
from tests.artifacts import entry, key, record_file, record_files, snapshot, sql, store_of, with_binary
from tests.processes import run

DAY = 86_400
HOSTILE = '[red]<script>"\n\x1b[2J\u202e'


@pytest.fixture
def filled(folder):
    """name: target, toolchain, size, compile seconds, days since its last use"""
    table = {
        "softmax": ("sm_90", "nvrtc 13.0.88", 3000, 1.0, 40),
        "SoftPlus": ("sm_80", "nvrtc 12.9.86", 9000, 0.5, 3),
        "adam": ("x86-64-v3", "gcc 12.2.0", 1000, 2.0, 0),
    }
    for name, (target, toolchain, size, seconds, days) in table.items():
        stored = kc.Cache().insert(
            kc.Entry(key(name, target, toolchain), bytes(size), name=name, compile_seconds=seconds)
        )
        os.utime(record_file(folder, stored.id), (time.time() - days * DAY,) * 2)


def names(rows):
    return " ".join(row["name"] for row in rows)


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", "adam SoftPlus softmax"), ("--sort SIZE", "SoftPlus softmax adam"), ("--name soft*", "SoftPlus softmax")]
    + [("--sort compile-time", "adam softmax SoftPlus"), ("--target 9.0", "softmax"), ("--toolchain 12.9", "SoftPlus")]
    + [("--target SM_90,80", "SoftPlus softmax"), ("--target cuda --newer-than 1w", "SoftPlus"), ("--name soft", "")]
    + [("--older-than 30d", "softmax")],
)
def test_ls_filters_and_sorts(filled, cli, options, expected):
    assert names(cli("ls", "--json", *options.split())) == expected


def test_ls_prints_a_line_for_each_entry(filled, cli):
    header, *lines = cli("ls").splitlines()
    assert header.split()[:3] == ["ID", "NAME", "TARGET"]
    assert len(lines) == 3
    assert lines[2].split()[:3] == [key("softmax").id[:8], "softmax", "sm_90"]
    assert lines[2].endswith("40 days ago")
    assert cli("ls", "--json")[0].keys() >= {"id", "name", "target", "toolchain", "bytes"}


def test_ls_stats_and_why_open_no_record(filled, cli):
    code = """
    from kernelcache.cli.main import main
    opened = []
    sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".kce") and opened.append(args[0]))
    counts = [(main([command], standalone_mode=False), len(opened))[1] for command in ("ls", "stats", "why")]
    main(["show", key("softmax").id], standalone_mode=False)
    print(json.dumps([*counts, len(opened)]))
    """
    assert run(code)[0] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("command", "named"),
    [("ls --target sm90x", "'sm90x' is not a target"), ("ls --older-than 30", "'30' is not an age")]
    + [("prune --max-size big", "'big' is not a size"), ("show xyz", "'xyz' is not an id"), ("prune --name=", "empty")]
    + [("prune --target=", "target"), ("prune --target ,", "target")],
)
def test_a_bad_value_is_named(filled, cli, command, named):
    assert named in cli(*command.split(), status=2)
    assert len(kc.Cache()) == 3


def test_a_bad_variable_is_named(folder, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_STRICT", "perhaps")
    assert "KERNELCACHE_STRICT: 'perhaps'" in cli("stats", status=2)
    assert "KERNELCACHE_STRICT: 'perhaps'" in cli("doctor", status=1)


def test_short_ids_name_one_entry_each_and_an_ambiguous_one_is_refused(folder, cli):
    built = [kc.Cache().insert(entry("a", toolchain=toolchain)) for toolchain in ("one", "two")]
    for line in cli("ls").splitlines()[1:]:
        short, _, _, toolchain = line.split()[:4]
        assert cli("show", short.upper(), "--json")["toolchain"] == toolchain
    assert "ambiguous" in cli("rm", built[0].id[:8], status=2)
    assert "no entry has the id" in cli("rm", built[0].id, key("b").id, status=1)
    assert len(kc.Cache()) == 2
    cli("rm", built[0].id)
    assert cli("show", built[0].id[:8], "--json")["id"] == built[1].id
    near = ["0123456789ab".ljust(64, "0"), "01234567ffff".ljust(64, "0"), "f" * 64]
    assert list(map(short_ids(near).get, near)) == ["0123456789ab", "01234567ffff", "ffffffff"]


def test_show(folder, cli, tmp_path):
    (stored,) = kc.jit(lambda x: np.exp(x).sum(-1)).compile(np.ones((3, 4), "f"), target="sm_90").entries
    text = cli("show", stored.id[:8])
    for part in (
        "array 0 (x)  float32[i0, i1]",
        "v0 = exp(a0)",
        "--fmad=false",
        "registers",
        "__global__",
        "Compile log",
    ):
        assert part in text
    shown = cli("show", stored.id[:8], "--json")
    assert shown["parts"] == stored.key.parts
    assert all(each["registers"] > 0 < each["shared_bytes"] for each in shown["resources"])
    cli("show", stored.id[:8], "-o", tmp_path / "out.cubin")
    assert (tmp_path / "out.cubin").read_bytes() == stored.binary
    assert len(shown["resources"]) == 2
    assert "No such file" in cli("show", stored.id[:8], "-o", tmp_path / "no/out.cubin", status=1)


def step(activation):
    def layer(x, w):
        return activation(x * w)

    return kc.jit(layer)


def test_why_names_a_dtype_an_op_and_a_target(folder, cli):
    x, half = np.ones(3, "float32"), np.ones(3, "float16")
    step(np.tanh).compile(x, x, target="sm_90")
    assert "No earlier entry" in cli("why")
    (second,) = step(np.tanh).compile(x, half, target="sm_90").entries
    assert "(w)  float32[i0] -> float16[i0]" in cli("why", "layer")
    step(np.exp).compile(x, x, target="sm_90")
    assert "v1 = tanh(v0) -> v1 = exp(v0)" in cli("why", "LAYER")
    step(np.exp).compile(x, x, target="sm_80")
    assert cli("why", "layer", "--json")[0]["differences"] == [{"part": "target", "old": "sm_90", "new": "sm_80"}]
    assert "float16" in cli("why", second.id[:8])
    assert len(cli("why", "--json")) == 4
    assert "no entry is named 'nothing'" in cli("why", "nothing", status=1)


def test_why_names_an_option_a_header_and_a_toolchain(folder, cli):
    parts = {"source": "s", "options": "-O3\n-DN=1", "header a.h": "xxh3:" + "1" * 32}
    changes = [({"options": "-O3\n-DN=2"}, "one"), ({"header a.h": "xxh3:" + "2" * 32}, "one"), ({}, "two")]
    expected = ["options  -DN=1 -> -DN=2", "header a.h  xxh3:11111111 -> xxh3:22222222", "toolchain  one -> two"]
    kc.Cache().insert(kc.Entry(kc.Key(parts, "sm_90", "one"), b""))
    for (change, toolchain), line in zip(changes, expected):
        stored = kc.Cache().insert(kc.Entry(kc.Key(parts | change, "sm_90", toolchain), b""))
        assert cli("why", stored.id).splitlines()[1] == f"  {line}"


def test_the_log_explains_each_miss(folder):
    code = "def f(x): return -x\n[kc.jit(f).compile(np.ones(3, dtype), target='sm_90') for dtype in 'fdd']"
    log = run(code, env={"KERNELCACHE_LOG": "Info"})[1]
    assert log.count("f missed for sm_90") == 2
    assert "array 0 (x)  float32[i0] -> float64[i0]" in log


def test_stats_has_the_same_counters_in_every_form(filled, cli, folder):
    kc.Cache().get(key("softmax")), kc.Cache().get(key("absent"))
    figures = cli("stats", "--json")
    size = sum(file.stat().st_size for file in record_files(folder))
    assert figures.items() >= {"disk_hits": 1, "misses": 1, "saved_seconds": 1.0, "entries": 3, "bytes": size}.items()
    families = text_string_to_metric_families(cli("stats", "--prometheus"))
    assert {family.name.removeprefix("kernelcache_"): family.samples[0].value for family in families} == figures
    assert tuple(COUNTERS) == kc.stats()._fields
    assert "1 of 2 lookups past memory (50.0%)" in cli("stats")
    assert "of 5.0 GB" in cli("stats")
    assert cli("stats", "--zero", "--json").items() >= {"disk_hits": 0, "entries": 3}.items()


def test_verify_finds_damage_and_fix_removes_it(filled, cli, folder):
    assert "Checked 3 entries: 0 damaged" in cli("verify")
    record_file(folder, key("softmax").id).write_bytes(b"?")
    sql(folder, "UPDATE Cache SET tag = x'00' WHERE size BETWEEN 9000 AND 9999")
    assert "is damaged" in cli("show", key("softmax").id, status=1)
    assert "index row" in cli("verify", status=1)
    assert len(kc.Cache()) == 3
    assert len(cli("verify", "--fix", "--json", status=1)["damaged"]) == 2
    assert cli("verify", "--json")["checked"] == 1


def test_a_ruined_database_is_reported_and_fixed_only_when_asked(folder, cli):
    run("kc.Cache().insert(entry('a'))")
    (store_of(folder) / "cache.db").write_bytes(b"?" * 5000)
    assert all("damaged" in cli(command, status=1) for command in ("ls", "stats", "verify", "doctor", "verify"))
    cli("verify", "--fix", status=1)
    assert cli("ls", "--json") == []


def test_recompile_compares_bytes(filled, cli, folder):
    built = [kc.jit(np.exp).compile(np.ones(3), target=target).entries[0] for target in ("cpu", "sm_90")]
    report = cli("verify", "--recompile", "--json")
    assert (report["checked"], report["not_rebuilt"]) == (5, {"it has no recipe": 3})
    for each in built:
        with_binary(record_file(folder, each.id), each.id, each.binary[::-1])
    cli("verify")
    damaged = cli("verify", "--recompile", "--json", status=1)["damaged"]
    assert {row["id"] for row in damaged} == {each.id for each in built}


@pytest.mark.parametrize(
    ("options", "removed"),
    [("--max-size 11kB", "softmax"), ("--max-size 2kB", "softmax SoftPlus"), ("--older-than 30d", "softmax"), ("", "")]
    + [("--target 80", "SoftPlus"), ("--toolchain GCC", "adam"), ("--toolchain gcc --max-size 0", "adam")],
)
def test_prune(filled, cli, folder, options, removed):
    before = snapshot(store_of(folder) / key("softmax").id[:2]), record_files(folder)
    assert "Would remove" in cli("prune", "--dry-run", *options.split())
    assert (snapshot(store_of(folder) / key("softmax").id[:2]), record_files(folder)) == before
    assert names(cli("prune", "--json", *options.split())) == removed
    assert len(kc.Cache()) == len(record_files(folder)) == 3 - len(removed.split())


def test_clear_asks_first_and_deletes_only_what_the_cache_made(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("cache.db", "store/ab/x.val", "locks/mine", "counters", "old-photos/1.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("precious")
    before = snapshot(tmp_path)
    kc.Cache("~").insert(entry("a"))
    for answer in ("n\n", ""):
        assert "Remove 1 entry" in cli("--dir", "~", "clear", input=answer, status=1)
        assert len(kc.Cache("~")) == 1
    cli("--dir", "~", "clear", input="y\n")
    assert not record_files(tmp_path)
    assert snapshot(tmp_path).items() >= before.items()


def test_doctor_says_where_each_setting_came_from(folder, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "500m")
    report = cli("doctor", "--dir", folder, "--json")
    assert report["settings"]["KERNELCACHE_MAX_SIZE"] == {"value": "500.0 MB", "origin": "environment"}
    assert [report["settings"][f"KERNELCACHE_{name}"]["origin"] for name in ("DIR", "LOG")] == ["argument", "default"]
    assert report["machine"]["nvrtc"].startswith("nvrtc 1")
    assert "file system" in cli("doctor")


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kernelcache", *arguments]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(4096)
    return shown.decode()


def test_stored_text_stays_text_on_a_terminal(folder):
    hostile = kc.Key({HOSTILE: HOSTILE}, HOSTILE, HOSTILE)
    kc.Cache().insert(kc.Entry(hostile, b"", name=HOSTILE, log=HOSTILE, files={"k.cu": HOSTILE.encode()}))
    for command in (["ls"], ["show", hostile.id], ["why"]):
        shown = on_a_terminal(*command)
        assert '[red]<script>"\\n\\x1b[2J\\u202e' in shown
        assert "\x1b[2J" not in shown
        assert "\u202e" not in shown


def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_only_the_result(filled):
    assert "Verifying" in on_a_terminal("verify")
    piped = subprocess.run([sys.executable, "-m", "kernelcache", "verify"], capture_output=True, text=True, check=True)
    assert (piped.stdout, piped.stderr) == ("Checked 3 entries: 0 damaged, 0 leftovers.\n", "")


def test_a_closed_pipe_is_no_traceback(folder):
    # More than a pipe holds.
    for name in range(40):
        kc.Cache().insert(entry(name, toolchain="t" * 5000))
    piped = subprocess.run(f"{sys.executable} -m kernelcache ls | head -1", shell=True, capture_output=True, text=True)
    assert piped.stdout.startswith("ID")
    assert piped.stderr == ""
