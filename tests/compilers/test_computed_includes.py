"""Source whose headers only NVRTC can tell: what must recompile, what must hit, and what must rebuild."""

# ruff: noqa: F811
import os
import random
import shutil
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.compilers.nvrtc import library, toolchain
from kernelcache.headers import installed
from tests.compilers.projects import COMPUTED, KERNEL, build, defines, either_way, project, toolkit, value_of, write  # noqa: F401
from tests.processes import race, run

# After such a test, its process needs a helper process for each list, which would slow the quick tier's other tests.
CONFUSES_NVRTC = pytest.mark.slow


def edit_keeping_size_and_time(path, text):
    status = os.stat(path)
    os.utime(write(path, text), ns=(status.st_atime_ns, status.st_mtime_ns))


WAYS_IN = {
    "a macro with an argument": (COMPUTED, ["-Iinc"]),
    "an option": ("#include NAME", ['-DNAME="inc/v.h"']),
    "an absolute path": ("#include NAME", ['-DNAME="{project}/inc/v.h"', "-Iother"]),
    "dots": ("#define S(x) #x\n#include S(../inc/v.h)", ["-Iother"]),
    "a folder pasted from three": ("#define P(a, b, c) <a##b##c/v.h>\n#include P(i, n, c)", ["-I."]),
    "a pre-include": ("", ["--pre-include=inc/computed.h"]),
    "#include_next": ("#include <v.h>", ["-Inext", "-Iinc"]),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_an_edit_recompiles_and_going_back_hits(project, counted, way):
    write("inc/v.h", defines(1)), write("other/unused.h", ""), write("next/v.h", "#include_next <v.h>\n")
    write("inc/computed.h", '#define NAME "v.h"\n#include NAME\n')
    lines, options = WAYS_IN[way]
    source, options = f"{lines}\n{KERNEL}", [each.replace("{project}", str(project)) for each in options]
    first = build(source, *options)
    edit_keeping_size_and_time("inc/v.h", defines(2))
    assert [value_of(first), value_of(build(source, *options))] == [1, 2]
    write("inc/v.h", defines(1)), write("other/unused.h", "changed")
    assert build(source, *options, cache=kc.Cache()) == first
    assert (counted("compiles"), counted("bypassed")) == (2, 0)


def test_a_second_process_hits_in_a_moved_project_without_nvrtc(project, tmp_path):
    (
        write("inc/lib.h", "#define STD(h) <cuda/std/h>\n#include STD(cstdint)\n"),
        write("inc/cuda/std/cstdint", defines(1)),
    )
    code = """
    entry = kc.compile_cuda(sys.argv[1], options=[f"-I{os.getcwd()}/inc"], target="sm_90")
    print(json.dumps([entry.id, "libnvrtc" in open("/proc/self/maps").read()]))
    """
    source = f"#include <lib.h>\n{KERNEL}"
    first, moved = build(source, "-Iinc"), shutil.copytree(project, tmp_path / "moved é")
    assert run(code, source, cwd=moved, env={"KERNELCACHE_STRICT": 1}) == ([first.id, False], "")


def test_an_unused_header_with_a_computed_include_does_not_stop_caching(toolkit, counted):
    write(toolkit() / "thrust/universal_vector.h", ""), write("vendored/thrust/universal_vector.h", "#include NAME\n")
    source, options = f"#include <cuda_fp16.h>\n{KERNEL}", ("-Ivendored", f"-I{toolkit()}")
    first = build(source, *options)
    write("vendored/thrust/universal_vector.h", "#include OTHER __DATE__\n")
    assert build(source, *options, cache=kc.Cache()) == first
    assert (counted("compiles"), counted("bypassed")) == (1, 0)


@pytest.mark.parametrize("name", [pytest.param("<v.h>", marks=CONFUSES_NVRTC), '"{project}/inc/v.h"'])
def test_an_installed_header_may_reach_the_users_by_a_macro(either_way, toolkit, project, counted, name):
    write(toolkit() / "hook.h", "#include USER_CONFIG\n")
    options = [f"-I{toolkit()}", f"-DUSER_CONFIG={name.format(project=project)}", *(["-Iinc"] if "<" in name else [])]
    found = []
    for value in (1, 2, 1):
        write("inc/v.h", defines(value))
        found.append(value_of(build(f"#include <hook.h>\n{KERNEL}", *options)))
    assert found == [1, 2, 1]
    assert (counted("compiles"), counted("bypassed")) == (2, 0)


def test_a_new_header_is_seen_by_a_probe_and_when_it_hides_another(either_way, counted):
    write("last/lib/has.h", "#define HAS_INCLUDE(x) __has_include(x)\n#define HAS(x) HAS_INCLUDE(x)\n")
    chooser = f'#include "has.h"\n#define NAME "v.h"\n#if HAS(<v.h>)\n#include NAME\n#else\n{defines(1)}#endif\n'
    write("last/lib/lib.h", chooser)
    source, found = f"#include <lib/lib.h>\n{KERNEL}", []
    for value, path in enumerate(["last/unrelated.txt", "last/v.h", "first/v.h", "last/lib/v.h"], 1):
        write(path, defines(value))
        found.append(value_of(build(source, "-Ifirst", "-Ilast")))
    os.remove("last/lib/v.h")
    assert [*found, value_of(build(source, "-Ifirst", "-Ilast"))] == [1, 2, 3, 4, 3]
    assert (counted("compiles"), counted("bypassed")) == (4, 0)


def test_a_header_that_hides_one_which_was_skipped_as_included_already_is_seen():
    write("inc/v.h", f"#pragma once\n{defines(1)}"), write("inc/lib/lib.h", '#define NAME "v.h"\n#include NAME\n')
    source = f"#include <v.h>\n#include <lib/lib.h>\n{KERNEL}"
    assert value_of(build(source, "-Iinc")) == 1
    write("inc/lib/v.h", f"#undef VALUE\n{defines(2)}")
    assert value_of(build(source, "-Iinc")) == 2


@CONFUSES_NVRTC
def test_the_list_is_whole_after_a_compile_that_stopped_inside_a_header(counted):
    write("inc/v.h", "#error stop here\n")
    with pytest.raises(kc.CompileError, match=r"inc/v\.h\(1\).*stop here"):
        build(COMPUTED + KERNEL, "-Iinc")
    write("inc/v.h", '#include "inner.h"\n'), write("inc/inner.h", defines(1)), write("inc/unused.h", "")
    entry = build(COMPUTED + KERNEL, "-Iinc")
    assert {name for name in entry.details if name.endswith(".h")} == {"header v.h", "header inner.h"}
    with pytest.raises(kc.CompileError, match="NVRTC failed for sm_90") as caught:
        build(f"{COMPUTED}not C++", "-Iinc")
    assert str(caught.value).count(caught.value.log.strip()) == 1


@CONFUSES_NVRTC
def test_a_list_that_lacks_a_header_is_not_trusted(counted):
    """NVRTC 13.5 leaves z.h out of this one."""
    write("a/sub/y.h", "")
    source = f"#define STR(x) #x\n#include STR(../z.h)\n#include <y.h>\n{KERNEL}"
    found = []
    for value in (1, 2, 1):
        write("z.h", f'#ifndef Z\n#define Z\n#include "z.h"\n{defines(value)}#endif\n')
        found.append(value_of(build(source, "-Ia/sub", "-Ia")))
    assert found == [1, 2, 1]
    assert (counted("compiles"), counted("bypassed")) == (2, 0)


def test_names_from_line_directives_are_not_taken_for_headers(toolkit, counted):
    write("inc/v.h", '#line 7 "/absent/model.py"\n#include <cuda_fp16.h>\n')
    for source in (COMPUTED, "#include <v.h>\n"):
        assert value_of(build(source + KERNEL, "-Iinc", f"-I{toolkit()}")) == 1
    assert (counted("misses"), counted("bypassed")) == (2, 0)


def while_compiling(monkeypatch, change):
    """Calls `change` once, after NVRTC has read the headers and before its result is looked at."""
    real = toolchain.Nvrtc.compile

    def compile_then_change(*arguments):
        monkeypatch.setattr(toolchain.Nvrtc, "compile", real)
        built = real(*arguments)
        change()
        return built

    monkeypatch.setattr(toolchain.Nvrtc, "compile", compile_then_change)


@pytest.mark.parametrize(
    ("change", "then"),
    [
        (lambda: edit_keeping_size_and_time("inc/v1.h", defines(2)), 2),
        (lambda: write("first/v1.h", defines(2)), 2),
        (lambda: write("inc/new.h", ""), 3),
        (lambda: os.remove("inc/old.h"), 4),
    ],
    ids=["edited", "hidden", "probed and added", "probed and removed"],
)
def test_nothing_is_stored_if_a_header_changes_during_the_compile(monkeypatch, counted, change, then):
    write("inc/v1.h", defines(1)), write("inc/old.h", "")
    source = f"#if __has_include(<new.h>)\n{defines(3)}#elif !__has_include(<old.h>)\n{defines(4)}#else\n"
    source += f"#define NAME(number) <v##number.h>\n#include NAME(1)\n#endif\n{KERNEL}"
    while_compiling(monkeypatch, change)
    assert value_of(build(source, "-Ifirst", "-Iinc")) == 1
    assert (counted("bypassed"), len(kc.Cache())) == (1, 0)
    assert value_of(build(source, "-Ifirst", "-Iinc")) == then


def test_a_log_that_grows_beside_the_headers_changes_nothing(either_way, monkeypatch, counted):
    write("inc/v.h", defines(1)), write("job.log", "started"), write("inc/notes", "")
    while_compiling(monkeypatch, lambda: (write("job.log", "compiling"), write("inc/notes", "more")))
    assert build(COMPUTED + KERNEL, "-Iinc") == build(COMPUTED + KERNEL, "-Iinc", cache=kc.Cache())
    assert (counted("compiles"), counted("bypassed")) == (1, 0)


def test_why_and_a_strict_miss_name_the_header(cli):
    for value in (1, 2):
        write("inc/v.h", defines(value))
        build(COMPUTED + KERNEL, "-Iinc", name="saxpy")
    assert [each["part"] for each in cli("why", "saxpy", "--json")[0]["differences"]] == ["header v.h"]
    write("inc/v.h", defines(3))
    with pytest.raises(kc.CacheMissError, match=r"header v\.h  xxh3"):
        build(COMPUTED + KERNEL, "-Iinc", name="saxpy", cache=kc.Cache(strict=True))


def test_strict_mode_lets_through_what_is_bypassed(counted):
    write("inc/v.h", defines(2) + "__device__ char day[] = __DATE__;\n")
    assert value_of(build(COMPUTED + KERNEL, "-Iinc", cache=kc.Cache(strict=True))) == 2
    assert counted("bypassed") == 1


def test_a_header_whose_folder_is_not_named_in_utf_8_is_still_right():
    folder = os.fsdecode(b"caf\xe9")
    for value in (1, 2):
        write(f"{folder}/v.h", defines(value))
        assert value_of(build(COMPUTED + KERNEL, f"-I{folder}")) == value


def test_with_no_room_for_a_trace_it_is_cached_by_whole_folders(monkeypatch, counted):
    monkeypatch.setattr("tempfile.tempdir", "/nonexistent")
    write("inc/v.h", defines(1))
    assert build(COMPUTED + KERNEL, "-Iinc") == build(COMPUTED + KERNEL, "-Iinc", cache=kc.Cache())
    assert (counted("compiles"), counted("bypassed")) == (1, 0)


@pytest.mark.slow
def test_racing_processes_compile_once():
    write("inc/v.h", defines(1))
    code = f"kc.compile_cuda({COMPUTED + KERNEL!r}, options='-Iinc', target='sm_90'); print(kc.stats().compiles)"
    assert sorted(compiles for compiles, _ in race([code] * 3)) == [0, 0, 1]


def test_a_warm_start_checks_only_the_installed_headers_that_were_read(toolkit, monkeypatch, counted):
    source, root = f"#include <cuda_fp16.h>\n{KERNEL}", toolkit()
    first, surveys, real = build(source, f"-I{root}"), [], installed._stamps
    monkeypatch.setattr(installed, "_stamps", lambda *arguments: surveys.append(arguments[0]) or real(*arguments))
    write(root / "vector_types.h", "// Nothing includes this.\n")
    assert build(source, f"-I{toolkit()}", cache=kc.Cache()) == first
    assert surveys == []
    edit_keeping_size_and_time(root / "inner.h", defines(2))
    assert value_of(build(source, f"-I{toolkit()}", cache=kc.Cache())) == 2
    write(root / "shim.h", defines(3))
    assert value_of(build(source, f"-I{toolkit()}", cache=kc.Cache())) == 3
    assert counted("bypassed") == 0


class RandomProject:
    """Headers that include each other in every way, each leaving its number in the kernel's data."""

    FOLDERS = ("", "a/", "b/", "a/sub/", "b/sub/")
    NAMES = ("x.h", "y.h", "z.h")

    def __init__(self, seed, has_cycles):
        self.has_cycles = has_cycles
        self.random = random.Random(seed)
        self.count = 100
        self.files = {}
        for _ in range(10):
            self.add()
        self.history = [dict(self.files)]
        self.options = self.random.sample(["-Ia", "-Ib", "-Ia/sub", "-I."], 3)
        macros = "#define STR(x) #x\n#define ANGLED(x) <x>\n#define HAS(x) __has_include(x)\n"
        self.source = f"{macros}__device__ int order[] = {{\n{self.includes(6)}0}};\n"

    def includes(self, count, includer=""):
        names = [*self.NAMES, "sub/x.h", "sub/y.h", "../z.h"]
        names = [name for name in names if self.has_cycles or os.path.basename(name) > os.path.basename(includer)]
        lines = ""
        for name in self.random.choices(names, k=count) if names else ():
            literal, computed = self.random.choice([(f'"{name}"', f"STR({name})"), (f"<{name}>", f"ANGLED({name})")])
            probe = self.random.choice(["__has_include", "HAS"])
            action = self.random.choice([f"#include {literal}", f"#include {computed}", f"#include {computed}", "7,"])
            lines += f"#if {probe}({literal})\n{action}\n#endif\n"
        return lines

    def place(self):
        return self.random.choice(self.FOLDERS) + self.random.choice(self.NAMES)

    def existing(self):
        return self.random.choice(sorted(self.files))

    def add(self, path=None):
        path, self.count = path or self.place(), self.count + 1
        body = f"{self.count},\n{self.includes(self.random.randrange(3), path)}"
        guarded = [f"#pragma once\n{body}", f"#ifndef G{self.count}\n#define G{self.count}\n{body}#endif\n"]
        self.files[path] = self.random.choice(guarded)

    def edit(self):
        """Keeps the size, and `save` keeps the time."""
        path, self.count = self.existing(), self.count + 1
        before, _, after = self.files[path].partition(",\n")
        self.files[path] = f"{before[:-3]}{self.count},\n{after}"

    def hide(self):
        self.add(self.random.choice(self.FOLDERS) + os.path.basename(self.existing()))

    def move(self):
        path = self.existing()
        self.files[self.random.choice(self.FOLDERS) + os.path.basename(path)] = self.files.pop(path)

    def restore(self):
        self.files = dict(self.random.choice(self.history))

    def change(self):
        """Returns whether the files are now as they have been before."""
        self.random.choice([self.edit, self.add, self.hide, self.move, self.restore])()
        self.history.append(dict(self.files))
        return self.files in self.history[:-1]

    def save(self):
        for path in {str(each) for each in Path().rglob("*.h")} - self.files.keys():
            os.remove(path)
        for folder in filter(None, self.FOLDERS):
            os.makedirs(folder, exist_ok=True)
        for path, text in self.files.items():
            os.utime(write(path, text), (1e9, 1e9))


@pytest.mark.parametrize(
    ("seed", "has_cycles"),
    [(0, False), pytest.param(1, False, marks=pytest.mark.slow), pytest.param(3, True, marks=CONFUSES_NVRTC)],
)
def test_after_random_changes_to_headers_the_cubin_is_that_of_a_real_compile(either_way, counted, seed, has_cycles):
    made = RandomProject(seed, has_cycles)
    given = library.Input(made.source.encode(), (*made.options, "-arch=sm_90"), name="kernel.cu")
    is_repeat, cubins = False, {}
    for _ in range(12):
        made.save()
        compiles, state = counted("compiles"), str(sorted(made.files.items()))
        if not is_repeat:
            cubins[state] = library.compile_program(toolchain.find(None).path, given).binary
        assert build(made.source, *made.options).binary == cubins[state]
        assert not is_repeat or counted("compiles") == compiles
        is_repeat = made.change()
    assert counted("bypassed") == 0
    assert len(set(cubins.values())) > 1


@pytest.mark.slow
def test_a_compile_with_no_room_for_a_trace_still_works(folder):
    code = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    entry = kc.compile_cuda("#include <cuda_fp16.h>\\n__global__ void k() {}", target="sm_90")
    print(json.dumps(entry.binary[1:4].decode()))
    """
    assert run(code)[0] == "ELF"


def test_a_tested_header_whose_name_starts_with_defined_is_seen(project):
    write("inc/v.h", "")
    source = f'{COMPUTED}#if __has_include("defined_types.h")\n{defines(2)}\n#else\n{defines(1)}\n#endif\n{KERNEL}'
    assert value_of(build(source, "-Iinc")) == 1
    write("defined_types.h", "")
    assert value_of(build(source, "-Iinc")) == 2


def test_a_header_that_hides_one_in_a_pasted_folder_is_seen_though_another_name_leads_to_that(project):
    write("inc/sm_90/v.h", defines(1)), write("first/unused.h", "")
    source = f"#define P(a, b, c) <a##b##c/v.h>\n#include P(sm, _, 90)\n{KERNEL}"
    options = "-Ifirst", "-Iinc", "-Iinc/sm_90"
    assert value_of(build(source, *options)) == 1
    write("first/sm_90/v.h", defines(2))
    assert value_of(build(source, *options)) == 2
