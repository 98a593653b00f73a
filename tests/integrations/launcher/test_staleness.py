"""kernelcache-cc never serves an output that the compiler would not have made."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest

from tests.integrations.launcher.projects import Project, code_and_data, compiler, script

pytestmark = pytest.mark.slow

GCC = ("gcc", "-MMD", "-Ifirst", "-Isecond", "-isystem", "system", "-c", "a.c")
BASE = {"a.c": "#include <a.h>\nint f(void) { return A; }\n", "first/.keep": "", "second/.keep": "", "system/.keep": ""}
ONE, TWO = "#define A 1\n", "#define A 2\n"
IF_THERE = "#if {}\n#define A 2\n#else\n#define A 1\n#endif\n"
# Each has the files before, and a change after which A is 2.
CHANGES = {
    "a system header": ({"system/a.h": ONE}, {"system/a.h": TWO}),
    "a header that hides another": ({"system/a.h": ONE}, {"second/a.h": TWO}),
    "in a new folder": ({"first/a.h": "#include <d/e/b.h>", "system/d/e/b.h": ONE}, {"second/d/e/b.h": TWO}),
    "beside the includer": (
        {"second/a.h": "#include <d/b.h>", "second/d/b.h": '#include "c.h"', "first/c.h": ONE},
        {"second/d/c.h": TWO},
    ),
    "of a macro's include": ({"second/a.h": "#define B <b.h>\n#include B", "system/b.h": ONE}, {"first/b.h": TWO}),
    "beside a macro's includer": ({"system/a.h": '#define B "b.h"\n#include B', "first/b.h": ONE}, {"system/b.h": TWO}),
    "of include_next": ({"first/a.h": "#include_next <a.h>", "system/a.h": ONE}, {"second/a.h": TWO}),
    "after a comment and a continued line": (
        {"first/a.h": "#/**/incl\\\nude <b.h>", "system/b.h": ONE},
        {"second/b.h": TWO},
    ),
    "has_include": ({"first/a.h": IF_THERE.format("__has_include(<b.h>)")}, {"system/b.h": ""}),
    "has_include, beside": (
        {"first/a.h": "#include <d/b.h>", "first/d/b.h": IF_THERE.format('__has_include("c.h")')},
        {"first/d/c.h": ""},
    ),
    "has_include, through macros": (
        {"first/a.h": "#define B <b.h>\n#define THERE(name) __has_include(name)\n" + IF_THERE.format("THERE(B)")},
        {"second/b.h": ""},
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_headers_recompiles_and_going_back_hits(tmp_path, change):
    before, after = CHANGES[change]
    project = Project(tmp_path / "project", BASE | before)
    assert project.build(*GCC) == "miss"
    earlier = project.read("a.o")
    for name, text in after.items():
        project.write(name, text)
    assert project.build(*GCC) == "miss"
    assert project.read("a.o") != earlier
    moved = Project(tmp_path / "moved", BASE | before, **project.variables)
    assert moved.build(*GCC) == "hit"
    assert moved.read("a.o") == earlier


def test_an_edit_that_keeps_size_and_time_recompiles_and_why_names_the_header(tmp_path):
    project = Project(tmp_path / "project", BASE | {"system/a.h": ONE})
    project.build(*GCC)
    status = (project.root / "system/a.h").stat()
    project.write("system/a.h", TWO)
    os.utime(project.root / "system/a.h", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert project.build(*GCC) == "miss"
    assert "[3]/a.h " in project.kernelcache("why")
    # Neither is read.
    project.write("first/unused.h", "")
    project.write("b.h", "")
    assert project.build(*GCC) == "hit"


def test_a_changed_cpath_recompiles(tmp_path):
    project = Project(tmp_path / "project", BASE | {"system/a.h": ONE, "x/include/a.h": TWO, "y/include/a.h": ONE})
    outcomes = [project.build(*GCC, **variables) for variables in ({}, {"CPATH": "x/include"}, {"CPATH": "y/include"})]
    assert outcomes == ["miss"] * 3


@pytest.mark.parametrize(
    "change",
    [
        "echo '#define A 2' > system/a.h",
        "echo > first/a.h",
        "echo >> a.c",
        "rm system/a.h",
        "mv system old; ln -s x system",
    ],
)
def test_nothing_is_stored_if_an_input_changes_during_the_compile(tmp_path, change):
    project = Project(tmp_path / "project", BASE | {"system/a.h": ONE, "x/a.h": TWO})
    gcc = script(project.root / "wrapped-gcc", f'gcc "$@" || exit\ncase "$*" in *a.c*) {change};; esac')
    assert project.build(gcc, *GCC[1:]) == "bypass"
    assert not project.stored()


def test_what_lies_behind_a_wrapper_and_what_native_means_are_in_the_key(tmp_path):
    project = Project(tmp_path / "project", BASE | {"system/a.h": ONE})
    # Only the CPU is replaced: the wrapper gives "native" the meaning that it would have on another machine.
    lines = 'for word; do shift; set -- "$@" "$(echo "$word" | sed "s/=native/=$CPU/")"; done\nexec $BEHIND "$@"'
    wrapper = script(project.root / "compile", lines)
    machines = [("gcc", "haswell"), ("gcc", "skylake-avx512"), (compiler("clang"), "haswell"), ("gcc", "haswell")]
    outcomes = [project.build(wrapper, "-march=native", *GCC[1:], BEHIND=behind, CPU=cpu) for behind, cpu in machines]
    assert outcomes == ["miss", "miss", "miss", "hit"]


def test_a_header_that_a_wrapper_forces_is_keyed_by_its_content(tmp_path):
    project = Project(tmp_path / "project", {"a.c": "int a = A;", "one/a.h": ONE, "two/a.h": TWO})
    for folder in ("one", "two"):
        wrapper = script(project.root / "wrapped-gcc", f'exec gcc -include {project.root}/{folder}/a.h "$@"')
        assert project.build(wrapper, "-c", "a.c") == "miss"


def test_clangs_libraries_are_in_the_key(tmp_path):
    project = Project(tmp_path / "project", {"a.c": ""})
    project.build(compiler("clang"), "-c", "a.c")
    libraries = re.findall(r"lib(?:clang|LLVM)\S*(?= =>)", project.run("ldd", compiler("clang")))
    shown = project.kernelcache("ls", "--json")
    programs = project.kernelcache("show", json.loads(shown)[0]["id"])
    assert [name for name in ("clang", *libraries) if name.partition(".")[0] not in programs] == []


KERNEL = """
#include "k.h"
__global__ void k(int* x) { *x = DEVICE; }
#ifndef __CUDA_ARCH__
int host() { return 1 + HOST; }
#endif
"""
HEADER = """
#ifndef __CUDA_ARCH__
#include "host.h"
#define DEVICE 0
#elif __CUDA_ARCH__ == 900
#include "90.h"
#else
#define DEVICE 8
#endif
"""


def test_nvcc_recompiles_for_the_host_pass_for_each_architecture_and_for_its_variables(tmp_path):
    files = {"k.cu": KERNEL, "k.h": HEADER, "host.h": "#define HOST 1", "90.h": "#define DEVICE 9"}
    project = Project(tmp_path / "project", files | {"own/.keep": ""})
    words = compiler("nvcc"), "-Iown", "-c", "k.cu", *(f"-gencode=arch=compute_{cc},code=sm_{cc}" for cc in (80, 90))
    assert [project.build(*words) for _ in range(2)] == ["miss", "hit"]
    # Only the code that nvcc generates includes the last.
    for name, text in (
        ("host.h", "#define HOST 2"),
        ("90.h", "#define DEVICE 7"),
        ("own/crt/host_runtime.h", "#include_next <crt/host_runtime.h>\n"),
    ):
        project.write(name, text)
        # Strict mode shows the miss, and spares its compile.
        assert project.build(*words, KERNELCACHE_STRICT=1, status=1) == "miss"
        project.write(name, files[name]) if name in files else shutil.rmtree(project.root / "own/crt")
    assert project.build(*words) == "hit"
    project.build(*words, NVCC_APPEND_FLAGS="--use_fast_math", KERNELCACHE_STRICT=1, status=1)
    assert "(none) -> -use_fast_math" in project.stderr
    assert project.build(words[0], "-ptx", "k.cu", NVCC_PREPEND_FLAGS="--keep") == "bypass"


def test_nvcc_recompiles_when_a_program_behind_it_or_the_native_gpu_changes(tmp_path):
    project = Project(tmp_path / "project", {"k.cu": "__global__ void k() {}"})
    real, toolkit = Path(compiler("nvcc")).parent.parent, tmp_path / "toolkit"
    # A copy made of links, but for the driver, which finds the others from its own path.
    shutil.copytree(real, toolkit, copy_function=os.symlink, ignore=shutil.ignore_patterns("include", "nvcc"))
    (toolkit / "include").symlink_to(real / "include")
    shutil.copy(real / "bin/nvcc", toolkit / "bin")
    words = script(tmp_path / "bin/nvcc", f'exec {toolkit}/bin/nvcc "$@"'), "-cubin", "-arch=native", "k.cu"

    def replace(program, text):
        (toolkit / program).unlink()
        script(toolkit / program, text)

    replace("bin/__nvcc_device_query", 'printf "$GPU"')
    assert [project.build(*words, GPU=gpu) for gpu in (80, 90)] == ["miss", "miss"]
    for program in ("nvvm/bin/cicc", "bin/ptxas"):
        replace(program, f'exec {real / program} "$@"')
        assert project.build(*words, GPU=90, KERNELCACHE_STRICT=1, status=1) == "miss"
        assert f" {Path(program).name} " in project.stderr.partition("programs")[2]
        (toolkit / program).unlink()
        (toolkit / program).symlink_to(real / program)
    host = script(tmp_path / "host/gcc", f'exec {compiler("gcc")} -DOTHER "$@"')
    path = f"{host.parent}:{os.environ['PATH']}"
    assert project.build(*words, GPU=90, PATH=path, KERNELCACHE_STRICT=1, status=1) == "miss"
    assert project.build(*words, GPU=90) == "hit"


@pytest.mark.parametrize(("name", "seed"), [("gcc", 1), ("clang", 3)])
def test_after_random_changes_the_output_is_always_the_real_compiles(tmp_path, name, seed):
    choose = random.Random(seed)
    folders, names = ("src", "first", "second", "system"), ("a.h", "b.h", "sub/c.h", "sub/d.h")
    lines = (
        '#include "{}"',
        "#include <{}>",
        '#undef NAME\n#define NAME "{}"\n#include NAME',
        "#if __has_include(<extra/{}>)\n+ 1000\n#endif",
    )

    def header(at):
        """It includes only later ones, all of which the system folder always has."""
        included = (choose.choice(lines).format(later) for later in names[at + 1 :] if choose.random() < 0.6)
        return "\n".join([f"+ {choose.randrange(1, 4) * 7**at}", *included, ""])

    files = {f"system/{each}": header(at) for at, each in enumerate(names)} | {f"{each}/.keep": "" for each in folders}
    files["src/main.c"] = 'int value = 0\n#include "a.h"\n#include <sub/c.h>\n;'
    history, outcomes = [files], []
    for step in range(16):
        files, at = dict(history[-1]), choose.randrange(len(names))
        own = [path for path in files if path.endswith(".h") and not path.startswith("system/") and "extra" not in path]
        action = choose.choice(["edit", "add", "add", "test", "move", "remove", "restore"])
        if action in ("edit", "add"):
            # A quoted name is also looked for beside its includer, so under sub/ too.
            folder = "system" if action == "edit" else choose.choice([*folders[:3], "first/sub", "system/sub"])
            files[f"{folder}/{names[at]}"] = header(at)
        elif action == "test":
            files[f"{choose.choice(folders)}/extra/{names[at]}"] = ""
        elif action == "restore" or not own:
            files = choose.choice(history)
        else:
            text = files.pop(path := choose.choice(own))
            if action == "move":
                files[f"{choose.choice(folders[:3])}/{path.partition('/')[2]}"] = text
        history.append(files)
        # Each step is at another path.
        project = Project(tmp_path / f"step {step}", files, KERNELCACHE_DIR=tmp_path / "cache")
        words = compiler(name), "-Ifirst", f"-I{project.root}/second", "-isystem", "system", "-MMD", "-c", "src/main.c"
        project.run(*words, "-o", "real.o")
        outcomes.append(project.build(*words))
        assert code_and_data(project.root / "main.o") == code_and_data(project.root / "real.o"), step
    assert set(outcomes) == {"hit", "miss"}
