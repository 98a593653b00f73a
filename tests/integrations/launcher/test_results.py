"""kernelcache-cc gives what the real command gives, wherever the project lies."""

import shutil
import signal
import sys
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.integrations.launcher.wiring import LAUNCHER
from tests.integrations.launcher.projects import Project, code_and_data, compiler, script
from tests.processes import wait_until

pytestmark = pytest.mark.slow

FILES = {
    "src/main.cpp": '#include "beside.h"\n#include <own.h>\n#include <vendor.h>\n#include <cstddef>\n'
    "int answer() { int unused; return BESIDE + own() + VENDOR + FORCED; }\n",
    "src/beside.h": "#define BESIDE 1\n",
    "include/own.h": "inline int own() { int idle; return 2; }\n",
    "vendor/vendor.h": "#define VENDOR 3\n",
    "forced.h": "#define FORCED 4\n",
    "build/.keep": "",
}
SMALL = {"a.c": '#include "a.h"\nint f(void) { return A; }\n', "a.h": "#define A 1\n"}
KERNEL = {"k.cu": '#include "k.h"\n__global__ void k(int* x) { int unused; *x = K; }\n', "k.h": "#define K 1\n"}
GCC = ("gcc", "-c", "a.c")


def test_a_hit_imports_nothing_that_only_a_miss_or_a_message_needs(tmp_path):
    project = Project(tmp_path / "project", SMALL)
    assert project.build(*GCC) == "miss"
    assert project.build(*GCC, PYTHONPROFILEIMPORTTIME=1) == "hit"
    imported = {line.rpartition("|")[2].strip() for line in project.stderr.splitlines()}
    assert "sqlite3" in imported
    assert not imported & {"logging", "json", "shutil", "tempfile", "diskcache", "zstandard", "bisect"}


def test_the_compiler_runs_alone_where_a_library_of_the_cache_is_missing(tmp_path):
    project = Project(tmp_path / "project", SMALL | {"lacking/msgpack.py": "raise ImportError"})
    assert project.build(*GCC, PYTHONPATH=project.root / "lacking") == ""
    assert project.read("a.o")
    assert not project.stderr


def test_the_adapter_conforms(tmp_path, monkeypatch):
    # The job finds the launcher as FlashInfer does.
    monkeypatch.setenv("CUDA_HOME", str(Path(compiler("nvcc")).parent.parent))
    job = """
import subprocess
subprocess.run("$FLASHINFER_CXX_LAUNCHER gcc -c a.c -o $$.o && cksum < $$.o", shell=True, check=True)
"""
    project = Project(tmp_path / "project", SMALL | {"job.py": job})
    kc.check_adapter("cc", project.root / "job.py", unknown_version=None, files=[project.root / each for each in SMALL])


def command(project, name, *more):
    root = project.root
    options = ["-Xcompiler", "-Wall", "-x", "cu"] if name == "nvcc" else ["-Wall", f"-ffile-prefix-map={root}=."]
    folders = [f"-I{root}/include", "-isystem", root / "vendor", "-include", root / "forced.h"]
    return compiler(name), *options, *folders, *more, "-c", root / "src/main.cpp", "-o", "build/main.o"


@pytest.mark.parametrize(
    ("name", "depfile"),
    [
        ("g++", ["-MMD", "-MF", "build/main.d"]),
        ("clang++", ["-MD", "-MP", "-MT", "a target"]),
        ("nvcc", ["--generate-dependencies-with-compile", "--dependency-output", "build/main.d"]),
    ],
)
def test_a_fresh_node_gets_the_real_output_depfile_and_warnings(tmp_path, name, depfile):
    remote = {"KERNELCACHE_REMOTE": tmp_path / "remote"}
    first = Project(tmp_path / "first", FILES, **remote)
    second = Project(tmp_path / "sécond node/deeper", FILES, KERNELCACHE_STRICT=1, **remote)
    for project, outcome in ((first, "miss"), (second, "hit")):
        project.run(*command(project, name, *depfile))
        real = code_and_data(project.root / "build/main.o"), project.dependencies("build/main.d"), project.stderr
        assert "unused" in project.stderr
        for made in ("build/main.o", "build/main.d"):
            (project.root / made).unlink()
        assert project.build(*command(project, name, *depfile)) == outcome
        assert project.dependencies("build/main.d") == real[1]
        assert project.stderr == real[2]
        if name != "nvcc":
            assert code_and_data(project.root / "build/main.o") == real[0]
    assert first.read("build/main.o") == second.read("build/main.o")


@pytest.mark.parametrize("kind", ["ptx", "fatbin"])
def test_nvccs_other_outputs_hit_with_the_toolkit_at_another_path(tmp_path, kind):
    project, nvcc = Project(tmp_path / "project", KERNEL), Path(compiler("nvcc"))
    (tmp_path / "moved").symlink_to(nvcc.parent.parent)
    assert project.build(nvcc, f"--{kind}", "-arch=sm_90", "k.cu") == "miss"
    built = project.read(f"k.{kind}")
    (project.root / f"k.{kind}").unlink()
    assert project.build(tmp_path / "moved/bin/nvcc", f"--{kind}", "-arch=sm_90", "k.cu", "--threads", "2") == "hit"
    assert project.read(f"k.{kind}") == built


def test_mmd_lists_a_header_that_a_system_folder_holds_but_did_not_supply(tmp_path):
    files = {
        "a.c": '#include "own.h"\n#include "vendor/x.h"\n#include <y.h>\n',
        "own.h": "",
        "vendor/x.h": "",
        "vendor/y.h": "",
    }
    project = Project(tmp_path / "project", files)
    words = "gcc", "-isystem", project.root / "vendor", "-MMD", "-c", project.root / "a.c"
    project.run(*words)
    real = project.dependencies("a.d")
    assert str(project.root / "vendor/x.h") in real[2]
    for outcome in ("miss", "hit"):
        assert project.build(*words) == outcome
        assert project.dependencies("a.d") == real


def test_two_copies_of_one_source_link_as_relocatable_code(tmp_path):
    project = Project(tmp_path / "project", dict.fromkeys(("a/k.cu", "b/k.cu"), "static __global__ void k() {}"))
    for folder in "ab":
        assert project.build(compiler("nvcc"), "-dc", f"{folder}/k.cu", "-o", f"{folder}/k.o") == "miss"
    assert project.read("a/k.o") != project.read("b/k.o")


def test_a_prefix_map_that_starts_to_match_recompiles_and_coloured_warnings_have_this_nodes_paths(tmp_path):
    files = {"a.c": "const char* f(void) { int unused; return __FILE__; }"}
    first, second = (Project(tmp_path / name, files, KERNELCACHE_DIR=tmp_path / "cache") for name in ("one", "two"))
    for project, old, outcome in ((first, "/typo", "miss"), (first, first.root, "miss"), (second, second.root, "hit")):
        options = "-Wall", "-fdiagnostics-color=always", f"-ffile-prefix-map={old}=."
        assert project.build("gcc", *options, "-c", project.root / "a.c") == outcome
    assert b"one/a.c" not in second.read("a.o")
    assert "two/a.c" in second.stderr
    assert "one/a.c" not in second.stderr


def test_the_paths_of_debug_information_can_be_kept_in_the_key(tmp_path):
    files = {"a.c": "int f(void) { return 1; }"}
    first, second = (Project(tmp_path / name, files, KERNELCACHE_DIR=tmp_path / "cache") for name in ("one", "two"))
    for keeps, outcome, held in ((0, "hit", b"one/a.c"), (1, "miss", b"two/a.c")):
        first.build("gcc", "-g", "-c", first.root / "a.c", KERNELCACHE_CC_KEEP_PATHS=keeps)
        assert second.build("gcc", "-g", "-c", second.root / "a.c", KERNELCACHE_CC_KEEP_PATHS=keeps) == outcome
        assert held in second.read("a.o")


def test_links_and_queries_pass_through_uncounted(tmp_path):
    project = Project(tmp_path / "project", SMALL)
    project.run(*GCC, "-fPIC")
    for words in (["--version"], ["-dumpmachine"], ["-shared", "a.o", "-o", "a.so"], ["-E", "a.c"]):
        real = project.run("gcc", *words)
        assert project.build("gcc", *words) == ""
        assert project.stdout == real
    assert project.build(compiler("nvcc"), "--version") == ""
    assert project.build("no-such-compiler", "--version", status=127) == ""
    assert "no-such-compiler cannot be run" in project.stderr
    assert "Usage: kernelcache-cc" in project.run(Path(sys.executable).with_name("kernelcache-cc"), "--help")


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        ({"a.c": "const char* when = __DATE__;"}, [], "a.c uses __DATE__"),
        ({"a.h": "#define A sizeof __TIME__"}, [], "a.h uses __TIME__"),
        ({}, ["-DWHEN=__TIMESTAMP__"], "uses __TIMESTAMP__"),
        ({"a.h": '#define A 1\nasm(".incbin \\"a.c\\"");'}, [], "the assembler read a file"),
        ({"a.h": "#define S(x) #x\n#if !__has_include(S(b.h))\n#define A 1\n#endif"}, [], "computed"),
        ({"a.h.gch": ""}, [], "precompiled header"),
        ({"a.h": '#define A 1\nasm(".incbin\\t" "\\"a.c\\"");'}, [], "the assembler read a file"),
        ({}, ["-Wp,-DWHEN=__TIME__"], "uses __TIME__"),
        ({"seed": ""}, ["-frandom-seed=seed"], "may read or write"),
        ({}, ["--coverage"], "--coverage may read or write"),
        ({}, ["-save-temps"], "-save-temps may read or write"),
        ({}, ["-Wp,-MD,a.d"], "may read or write"),
        ({}, ["-Wa,-adhln=a.lst"], "may read or write"),
        ({"b.c": ""}, ["b.c"], "more than one input"),
    ],
)
def test_what_no_key_can_cover_is_compiled_and_bypassed_with_a_reason(tmp_path, change, options, reason):
    project = Project(tmp_path / "project", SMALL | change, KERNELCACHE_LOG="info")
    assert project.build(*GCC, *options) == "bypass"
    assert reason in project.stderr
    assert project.read("a.o").startswith(b"\x7fELF")
    assert not project.stored()


def test_the_clock_in_a_comment_and_a_byte_order_mark_are_no_bypass(tmp_path):
    project = Project(tmp_path / "project", SMALL | {"a.h": b"\xef\xbb\xbf// __DATE__ \xe9\r\n#define A 1\r\n"})
    assert [project.build(*GCC) for _ in range(2)] == ["miss", "hit"]


def test_response_files_are_expanded(tmp_path):
    project = Project(tmp_path / "project", SMALL | {"outer": '-c "a.c"\r\n@inner\r\n', "inner": "-DB=1"})
    assert project.build("gcc", "@outer") == "miss"
    assert project.build("gcc", "-c", "a.c", "-DB=1") == "hit"
    project.write("inner", "-DB=2")
    assert project.build("gcc", "@outer") == "miss"
    assert "-DB=1 -> -DB=2" in project.kernelcache("why", "a.c")
    project.write("inner", "@inner")
    assert project.build("gcc", "@outer", status=1) == "bypass"


def test_a_failed_compile_is_the_compilers_own_and_is_not_stored(tmp_path):
    project = Project(tmp_path / "project", {"a.c": "int f(void) { return missing; }"})
    project.run(*GCC, status=1)
    real = project.stderr
    for _ in range(2):
        assert project.build(*GCC, status=1) == "miss"
        assert project.stderr == real
    project.build(*GCC, "--no-such-option", status=1)
    assert "unrecognized command-line option" in project.stderr
    project.write("a.c", "")
    project.build(*GCC, "-MD", "-MF", "no folder/a.d", status=1)
    assert "kernelcache" not in project.stderr


def test_a_compile_fails_though_its_parent_ignores_sigchld(tmp_path):
    project = Project(tmp_path / "project", SMALL)
    project.run(*GCC)
    project.write("a.c", "int f(void) { return missing; }")
    ignoring = "import os, signal as s, sys; s.signal(s.SIGCHLD, s.SIG_IGN); os.execv(sys.argv[1], sys.argv[1:])"
    project.run(sys.executable, "-c", ignoring, *LAUNCHER, *GCC, status=1)


def test_the_compile_runs_where_the_cache_fails_or_cannot_be_imported(tmp_path):
    project = Project(tmp_path / "project", SMALL)
    assert project.build(*GCC) == "miss"
    for record in project.stored():
        record.write_bytes(record.read_bytes()[:-1])
    project.write("shadow/xxhash.py", "raise ImportError")
    project.write("broken/sqlite3.py", "raise OSError")
    shadows = ({"PYTHONPATH": name} for name in ("shadow", "broken"))
    for variables in ({}, {"KERNELCACHE_DIR": "/proc/none"}, *shadows, {"KERNELCACHE_ADAPTERS": "-cc"}):
        (project.root / "a.o").unlink()
        project.run(*LAUNCHER, *GCC, **variables)
        assert project.read("a.o").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("first_compile", "statuses", "compiles"),
    [("true", [0, 0, 0], 1), ("exit 1", [0, 0, 1], 2)],
    ids=["works", "fails"],
)
def test_racing_builds_compile_once_and_one_takes_over_from_a_failure(tmp_path, first_compile, statuses, compiles):
    project = Project(tmp_path / "project", SMALL)
    lines = f"""case "$*" in
    *a.c*) echo >> compiles; until [ $(ls *.started | wc -l) = 3 ]; do sleep 0.05; done; sleep 0.2
        if mkdir first 2> /dev/null; then {first_compile}; fi;;
    *) touch $PPID.started;;
    esac
    exec gcc "$@"
    """
    gcc = script(project.root / "slow-gcc", lines)
    racers = [project.start(*LAUNCHER, gcc, "-c", "a.c", "-o", f"{number}.o") for number in range(3)]
    assert [racer.communicate()[0] for racer in racers] == [""] * 3
    assert (sorted(racer.returncode for racer in racers), len(project.read("compiles"))) == (statuses, compiles)
    assert len({path.read_bytes() for path in project.root.glob("*.o")}) == 1


def test_a_signal_reaches_the_compiler_and_ends_the_launcher(tmp_path):
    project = Project(tmp_path / "project", SMALL)
    gcc = script(project.root / "slow-gcc", 'case "$*" in *a.c*) echo $$ > pid; exec sleep 200;; esac\nexec gcc "$@"')
    with project.start(*LAUNCHER, gcc, "-c", "a.c") as launcher:
        wait_until(lambda: (project.root / "pid").exists() and project.read("pid"))
        launcher.terminate()
        assert launcher.wait() == -signal.SIGTERM
    assert not Path(f"/proc/{int(project.read('pid'))}").exists()


def test_a_signed_bundle_serves_a_strict_node_and_a_miss_names_the_header(tmp_path):
    signed = {"KERNELCACHE_SIGNING_KEY": "a key that is long enough for it"}
    first = Project(tmp_path / "first", SMALL, **signed)
    first.build(*GCC)
    first.kernelcache("run", "--record", tmp_path / "job.kcb", "--", *LAUNCHER, *GCC)
    first.kernelcache("export", tmp_path / "named.kcb", "--name", "a.c")
    for bundle in ("job.kcb", "named.kcb"):
        node = Project(tmp_path / f"{bundle} node", SMALL, KERNELCACHE_BUNDLES=tmp_path / bundle, KERNELCACHE_STRICT=1)
        assert node.build(*GCC, **signed) == "hit"
    node.build(*GCC, KERNELCACHE_SIGNING_KEY="another key that is long enough", status=1)
    node.write("a.h", "#define A 2\n")
    assert node.build(*GCC, status=1) == "miss"
    assert "headers  [source]/a.h " in node.stderr
    node.build(*GCC, "-O2", status=1)
    assert "(none) -> -O2" in node.stderr
    assert "headers" not in node.stderr


def test_cmake_builds_in_another_folder_with_no_compile(tmp_path):
    lists = "cmake_minimum_required(VERSION 3.18)\nproject(p C)\nadd_library(a STATIC a.c)\n"
    lists += "include(CheckIncludeFile)\ncheck_include_file(unistd.h HAS_UNISTD)\n"
    for name, outcome in (("first", "miss"), ("second", "hit")):
        project = Project(tmp_path / name, SMALL | {"CMakeLists.txt": lists}, KERNELCACHE_REMOTE=tmp_path / "remote")
        launcher = shutil.which("kernelcache-cc", path=Path(sys.executable).parent)
        # Its trial compiles are not for strict mode to refuse.
        configured = project.run(
            compiler("cmake"), "-B", "build", CMAKE_C_COMPILER_LAUNCHER=launcher, KERNELCACHE_STRICT=1
        )
        assert "unistd.h - found" in configured
        project.run("cmake", "--build", "build")
        assert project.counts() == {"hit": 0, "miss": 0, "bypass": 0, "error": 0} | {outcome: 1}
    project.write("a.h", "#define A 2\n")
    assert "Building C object" in project.run("cmake", "--build", "build")
