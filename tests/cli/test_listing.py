"""What `ls`, `show` and `stats` tell an operator, and the command line's help and completion."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

import kernelcache as kc
from kernelcache.cli.main import main
from kernelcache.compilers.targets import resolve_targets
from tests.artifacts import entry, key


def put(name, target="sm_90", origin="mylib", seconds=1.0, toolchain="nvrtc 13.0.88", **parts):
    its_key = kc.Key({"kernel": name} | parts, target, toolchain)
    return kc.Cache().insert(kc.Entry(its_key, b"binary", name=name, origin=origin, compile_seconds=seconds))


@pytest.mark.parametrize("width", [60, 80, 120])
def test_ls_fits_the_terminal_and_its_rows_can_be_told_apart(folder, cli, monkeypatch, width):
    for tile in range(17):
        put("step", tile=str(tile), toolchain="nvcc 13.5.79, gcc 12.2.0, glibc 2.36")
    put("triton_red_fused_" + "add_mul_" * 20 + "7"), put("\u6838" * 40, "x86-64-v3")
    monkeypatch.setenv("COLUMNS", str(width))
    *lines, total = cli("ls").splitlines()
    assert max(map(cell_len, lines)) <= width
    assert len({line[8:] for line in lines}) == len(lines) == 20
    assert any(re.search(r"triton_\w*\.\.\.\w*7 ", line) for line in lines)
    assert re.fullmatch(r"Total: 19 entries, [\d.]+ kB, 19.0 s of compiling", total)
    assert "COMPILE" in cli("ls", "--sort", "compile-time")


def test_a_pipe_is_not_fitted_to_the_size_that_readline_exports(folder, cli, monkeypatch):
    put("n" * 60)
    plain = cli("ls")
    monkeypatch.setenv("COLUMNS", "40"), monkeypatch.setenv("LINES", "24")
    assert cli("ls") == plain


def test_ls_limits_and_groups(folder, cli, monkeypatch):
    put("a", seconds=1), put("a", "sm_80", seconds=2), put("b", origin="other", seconds=5)
    assert [row["name"] for row in cli("ls", "--sort", "compile-time", "--limit", "1", "--json")] == ["b"]
    groups = cli("ls", "--group-by", "name", "--sort", "name", "--json")
    assert [(each["name"], each["entries"], each["compile_seconds"], each["targets"]) for each in groups] == [
        ("a", 2, 3, ["sm_80", "sm_90"]),
        ("b", 1, 5, ["sm_90"]),
    ]
    monkeypatch.setenv("COLUMNS", "80")
    _, first, total = cli("ls", "--group-by", "Origin", "--sort", "name", "-n", "1").splitlines()
    assert first.split()[:2] == ["mylib", "2"]
    assert total.endswith("1 of 2 shown")


def test_a_traced_kernel_shows_its_ops_and_its_source_line(folder, cli):
    def step(x):
        return np.tanh(x * 2)

    for dtype in ("float32", "float64"):
        kc.jit(step).compile(kc.Spec(4, dtype), target="sm_90")
    line = f"test_listing.py:{step.__code__.co_firstlineno + 1}"
    variants = sorted(row["variant"] for row in cli("ls", "--json"))
    assert variants == [f"{dtype} {line} multiply,tanh" for dtype in ("float32", "float64")]
    assert re.search(rf"traced at +{line}\n(.*\n)?ops +multiply, tanh\n", cli("show", "step"))


def test_show_takes_a_name(folder, cli, tmp_path):
    only, older, newer = put("add"), put("add_kernel", "sm_80"), put("add_kernel")
    assert cli("show", " ADD ", "--json")["id"] == only.id
    assert cli("show", "add_kernel", "--json")["id"] == newer.id
    assert older.id[:8] in cli("show", "add_kernel").splitlines()[0]
    assert "give the id" in cli("show", "add_kernel", "-o", tmp_path / "out", status=2)
    assert "no entry has that name" in cli("show", "sub_kernel", status=2)


@pytest.mark.parametrize(
    ("typed", "targets"),
    [
        ("A100,h100; L4", "sm_80 sm_90 sm_89"),
        ("NVIDIA A100-SXM4-80GB", "sm_80"),
        ("NVIDIA GeForce RTX 4090", "sm_89"),
        ("A10G T4 B200", "sm_86 sm_75 sm_100"),
    ],
)
def test_gpus_can_be_named(typed, targets):
    assert resolve_targets(typed) == targets.split()


def test_a_repeated_filter_matches_more(folder, cli):
    put("a", "sm_80"), put("b", "sm_90a", "other"), put("c", "sm_89", "third", toolchain="mycc 1")

    def found(options):
        return "".join(sorted(row["name"] for row in cli("ls", "--json", *options.split())))

    assert found("--target A100 --target H100") == found("--name a --name B") == "ab"
    assert found("--origin mylib --origin third") == found("--origin mylib,third") == "ac"
    assert found("--toolchain mycc --toolchain nvrtc") == "abc"


@pytest.mark.parametrize(
    ("words", "option"),
    [
        ("prune --dry-run --older-than 1d --older-than=2d", "--older-than"),
        ("why -n 1 --count 2", "--count"),
        ("--dir a ls --dir b", "--dir"),
        ("--dir a --dir b ls", "--dir"),
        ("run --job a --job b true --job c", "--job"),
    ],
)
def test_no_repeated_option_is_dropped_in_silence(folder, cli, tmp_path, monkeypatch, words, option):
    monkeypatch.chdir(tmp_path)
    assert cli(*words.split()).count(f"{option} is given more than once") == 1


def test_a_commands_own_options_are_not_taken_for_repeats(folder, cli):
    assert "more than once" not in cli("run", "--job", "a", "true", "--job", "b", "--job", "c")


def test_stats_by_origin_and_target(folder, cli):
    put("a"), put("b", "sm_80"), put("c", origin="other", seconds=4)
    code = "import kernelcache as kc; kc.Cache().bypass('why', origin='third')"
    cli("run", "--", sys.executable, "-c", code)
    summary = cli("stats", "--by", "origin", "--by", "target", "--json")
    assert [
        (each["origin"], each["entries"], each["compile_seconds"], each["bypassed"]) for each in summary["by_origin"]
    ] == [
        ("mylib", 2, 2, 0),
        ("other", 1, 4, 0),
        ("third", 0, 0, 1),
    ]
    assert {each["target"]: each["entries"] for each in summary["by_target"]} == {"": 0, "sm_80": 1, "sm_90": 2}
    assert re.search(r"\nmylib +2 .*\nsm_80 +1 ", cli("stats"), re.DOTALL)


def test_help_is_whole_and_in_groups_with_examples(cli):
    text = cli("--help")
    assert sorted(re.findall(r"^  (\w+)  +[A-Z]", text, re.MULTILINE)) == sorted(main.commands)
    assert not re.search(r"[a-z]\.\.\.", text)
    assert "\nLook at a cache:\n" in text
    assert "kernelcache run -- python train.py\n" in text


def test_bash_completes_ids_and_plain_names(folder, tmp_path, monkeypatch):
    for name in ("softmax", "soft; reboot"):
        kc.Cache().insert(entry(name))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    script = f"""
    eval "$(_KERNELCACHE_COMPLETE=bash_source kernelcache)"
    offer() {{
        COMP_WORDS=(kernelcache "$@") COMP_CWORD=$# COMPREPLY=()
        _kernelcache_completion kernelcache
        echo "${{COMPREPLY[*]}}"
    }}
    offer rm {key("softmax").id[:5]}; offer show so; offer show --dir {tmp_path}/empty so
    """
    offered = subprocess.check_output(["bash", "-c", script], text=True)
    assert offered.splitlines() == [key("softmax").id[:8], "softmax", ""]


@pytest.mark.parametrize("words", ["diff a", "ls --bundle a", "run -- python a"])
def test_the_shell_is_asked_to_complete_files(cli, words):
    variables = {"_KERNELCACHE_COMPLETE": "bash_complete", "COMP_WORDS": f"kernelcache {words}"}
    assert cli(env=variables | {"COMP_CWORD": str(len(words.split()))}, prog_name="kernelcache") == "file,a\n"
