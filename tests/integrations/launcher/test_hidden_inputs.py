"""Inputs that no depfile lists: what the assembler reads, the paths of files, and files that are only asked for."""

import os
import sys

import pytest

from kernelcache.integrations.launcher.wiring import LAUNCHER
from tests.integrations.launcher.projects import Project, code_and_data, compiler, script
from tests.verdicts import verdicts_in

pytestmark = pytest.mark.slow

ASSEMBLY = {
    "upper case": r'__asm__(".INCBIN \"data\"");',
    "joined strings": r'__asm__(".inc" /**/ "bin \"data\"");',
    "a macro": '#define S(x) #x\n#define D(a, b) S(a##b)\n__asm__("." D(inc, bin) " \\"data\\"");',
    "an escape": r'__asm__("\x2e\151ncbin \"data\"");',
    "an assembler macro": r'__asm__(".macro m a\n.inc\\a \"data\"\n.endm\nm bin");',
    "a repeat": r'__asm__(".irp a,bin\n.inc\\a \"data\"\n.endr");',
    "an include": r'__asm__(".Include \"more.s\"");',
    "a dialect's choice": r'void f(void) { __asm__(".in{c|c}bin \"data\"" :); }',
}


@pytest.mark.parametrize(
    ("words", "way"),
    [
        *((["gcc"], way) for way in ("upper case", "a macro", "an assembler macro", "an include")),
        *((["clang"], way) for way in ASSEMBLY),
        (["gcc", "-flto", "-ffat-lto-objects"], "joined strings"),
        (["nvcc", "-x", "cu"], "joined strings"),
        (["nvcc", "-x", "cu", "-ccbin", "clang++"], "a macro"),
    ],
    ids=lambda each: each if isinstance(each, str) else " ".join(each),
)
def test_the_output_has_what_the_assembler_reads_now(tmp_path, words, way):
    source = f"#ifndef __CUDA_ARCH__\n{ASSEMBLY[way]}\n#endif\n"
    files = {"src/a.c": source, "more.s": '.incbin "data"\n', "data": "what is there now"}
    project = Project(tmp_path / "project", files, KERNELCACHE_LOG="info")
    assert project.build(compiler(words[0]), *words[1:], "-c", "src/a.c") == "bypass"
    assert "assembler read a file" in project.stderr
    assert b"what is there now" in project.read("a.o")
    assert not project.stored()


def test_a_file_with_the_sources_name_that_the_assembler_reads_is_noticed(tmp_path):
    project = Project(tmp_path / "project", {"src/a.c": r'__asm__(".INCBIN \"a.c\"");', "a.c": "another file"})
    assert project.build("gcc", "-c", "src/a.c") == "bypass"


@pytest.mark.parametrize("words", [["gcc"], ["gcc", "-flto"], ["clang"]], ids=" ".join)
def test_assembly_that_reads_no_file_hits_and_links(tmp_path, words):
    source = '#include <stdio.h>\nint main(void) { __asm__ volatile(".balign 8\\n" "nop" ::: "memory"); puts("asm"); }'
    project = Project(tmp_path / "project", {"a.c": source})
    assert [project.build(compiler(words[0]), *words[1:], "-c", "a.c") for _ in range(2)] == ["miss", "hit"]
    project.run(*words, "a.o")
    assert project.run("./a.out") == "asm\n"


SITE = "env/site-packages/lib/include"
PACKAGE = """
#define CHECK(x) report(x, __FILE__, __LINE__)
#define HERE __FILE__
int report(int, const char*, int);
inline const char* own_place() { return __FILE__; }
inline const char* caller(const char* file = __builtin_FILE()) { return file; }
"""
# Each gives `f` a value that depends on where the project lies.
WITH_A_PATH = {
    "__FILE__": 'const char* f() { return __FILE__ ".txt"; }',
    "only its length": "int f() { return sizeof __FILE__; }",
    "a header's": "#include <own.h>\nint f() { return LENGTH; }",
    "__BASE_FILE__": "#include <base.h>\nint f() { return LENGTH; }",
    "an option's macro": "int f() { return sizeof WHERE; }",
    "__builtin_FILE": "int f() { return __builtin_strlen(__builtin_FILE()); }",
    "source_location": "#include <source_location>\nauto f() { return std::source_location::current().file_name(); }",
    "assert": "#include <assert.h>\nvoid f(int x) { assert(x); }",
    "pasted": "#define CAT(a, b) a##b\nint f() { return sizeof CAT(__FI, LE__); }",
    "a package's macro": "#include <package.h>\nint f() { return sizeof HERE + CHECK(1); }",
    "a package's default argument": "#include <package.h>\nconst char* f() { return caller(); }",
}
WITHOUT = {
    "a comment and a string": ('// __FILE__\nconst char* f() { return "__FILE__"; }', []),
    "assert under NDEBUG": (WITH_A_PATH["assert"], ["-DNDEBUG", "-g"]),
    "a package's messages": ("#include <package.h>\nint f() { return CHECK(*own_place()); }", []),
}


def two_nodes(tmp_path, source):
    files = {
        "m.cpp": source,
        "include/own.h": "enum { LENGTH = sizeof __FILE__ };",
        "include/base.h": "enum { LENGTH = sizeof __BASE_FILE__ };",
        f"{SITE}/package.h": PACKAGE,
    }
    return [Project(tmp_path / name, files, KERNELCACHE_REMOTE=tmp_path / "remote") for name in ("one", "the other")]


def with_full_paths(project, *more, name="g++"):
    folders = f"-I{project.root}/include", "-isystem", project.root / SITE
    return compiler(name), "-std=c++20", "-O1", "-DWHERE=__FILE__", *folders, *more, "-c", project.root / "m.cpp"


@pytest.mark.parametrize("way", WITH_A_PATH)
def test_a_program_never_gets_another_nodes_path(tmp_path, way):
    first, second = two_nodes(tmp_path, WITH_A_PATH[way])
    assert [project.build(*with_full_paths(project)) for project in (first, second, second)] == ["miss", "miss", "hit"]
    second.run(*with_full_paths(second), "-o", "real.o")
    ours, real, theirs = (
        code_and_data(path) for path in (second.root / "m.o", second.root / "real.o", first.root / "m.o")
    )
    assert ours == real != theirs


@pytest.mark.parametrize("way", WITHOUT)
def test_a_source_that_takes_no_path_hits_in_another_folder(tmp_path, way):
    source, options = WITHOUT[way]
    nodes = two_nodes(tmp_path, source)
    assert [project.build(*with_full_paths(project, *options)) for project in nodes] == ["miss", "hit"]


def test_a_relative_path_hits_anywhere_and_a_miss_names_the_path(tmp_path):
    first, second = two_nodes(tmp_path, WITH_A_PATH["__FILE__"])
    assert [project.build("g++", "-c", "m.cpp") for project in (first, second)] == ["miss", "hit"]
    assert second.build("g++", "-c", "./m.cpp", KERNELCACHE_LOG="info") == "miss"
    assert "m.cpp -> ./m.cpp" in second.stderr


def test_a_header_that_is_installed_on_one_node_and_the_users_on_another_has_its_own_path(tmp_path):
    first, second = two_nodes(tmp_path, WITHOUT["a package's messages"][0])
    second.write("vendor/package.h", PACKAGE)
    assert first.build("g++", "-isystem", first.root / SITE, "-c", "m.cpp") == "miss"
    assert second.build("g++", "-isystem", second.root / "vendor", "-c", "m.cpp") == "miss"
    assert b"the other/vendor/package.h" in second.read("m.o")


ASKING = '#if {}\nchar a[] = "it is there";\n#else\nchar a[] = "it is missing";\n#endif\n'


@pytest.mark.parametrize(
    ("name", "files", "before", "after"),
    [
        ('"opt.h"', ["opt.h"], "true", "rm opt.h"),
        ('"opt.h"', [], "true", "touch opt.h"),
        ('"opt.h"', [], "touch opt.h", "rm opt.h"),
        ("<sub/opt.h>", ["inc/sub/opt.h"], "true", "rm inc/sub/opt.h"),
        ("<sub/opt.h>", ["inc/sub/opt.h"], "true", "mv inc/sub inc/old"),
        ("<sub/opt.h>", ["ready/opt.h"], "true", "mv ready inc/sub"),
        ("<opt.h>", [], "mkdir later; touch later/opt.h", "rm -r later"),
        ("<opt.h>", ["far/opt.h"], "true", "rm far/opt.h"),
    ],
)
def test_nothing_is_stored_if_a_file_that_is_only_asked_for_comes_or_goes(tmp_path, name, files, before, after):
    source = ASKING.format(f"__has_include({name})")
    project = Project(tmp_path / "project", {"a.c": source} | dict.fromkeys([*files, "inc/.keep"], ""))
    if "far/opt.h" in files:
        (project.root / "inc/opt.h").symlink_to("../far/opt.h")
    lines = f'case "$*" in *a.c*) {before}; gcc "$@" || exit; {after};; *) gcc "$@";; esac'
    assert project.build(script(project.root / "wrapped-gcc", lines), "-Iinc", "-Ilater", "-c", "a.c") == "bypass"
    assert not project.stored()


def test_other_files_that_a_build_writes_beside_it_do_not_stop_a_compile_from_being_stored(tmp_path):
    project = Project(tmp_path / "project", {"a.c": ASKING.format('__has_include("opt.h")')})
    gcc = script(project.root / "wrapped-gcc", 'touch $$.o; gcc "$@"; rm $$.o')
    assert [project.build(gcc, "-I.", "-c", "a.c") for _ in range(2)] == ["miss", "hit"]


@pytest.mark.parametrize(
    "condition",
    [
        'CAT(__has_, include)("opt.h")',
        'CAT(TH, ERE)("opt.h")',
        'APPLY(THERE, "opt.h")',
        "THERE(<stem.h>)",
        "THERE(NAME)",
    ],
)
def test_a_question_that_macros_put_together_gets_todays_answer(tmp_path, condition):
    macros = "#define CAT(a, b) a##b\n#define THERE(x) __has_include(x)\n#define APPLY(f, x) f(x)\n#define stem opt\n"
    macros += "#define NAME <stem.h>\n"
    project = Project(tmp_path / "project", {"a.c": macros + ASKING.format(condition)})
    project.build("gcc", "-I.", "-c", "a.c")
    assert b"it is missing" in project.read("a.o")
    project.write("opt.h", "")
    project.build("gcc", "-I.", "-c", "a.c")
    assert b"it is there" in project.read("a.o")


def test_a_pasted_clock_is_bypassed(tmp_path):
    project = Project(tmp_path / "project", {"a.c": "#define CAT(a, b) a##b\nchar a[] = CAT(__TI, ME__);"})
    assert project.build("gcc", "-c", "a.c") == "bypass"


def test_a_link_by_which_a_macro_reached_a_header_again_is_followed(tmp_path):
    source = '#include "one/v.h"\n#define NAME "link/v.h"\n#include NAME\nchar a[] = TEXT;'
    files = {"one/v.h": '#pragma once\n#define TEXT "first"', "two/v.h": '#undef TEXT\n#define TEXT "second"'}
    project = Project(tmp_path / "project", {"a.c": source} | files)
    for folder, text in (("one", b"first"), ("two", b"second")):
        (project.root / "link").unlink(missing_ok=True)
        (project.root / "link").symlink_to(folder)
        assert project.build("gcc", "-c", "a.c") == "miss"
        assert text in project.read("a.o")


@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_a_twin_of_a_header_with_pragma_once_is_read_as_the_compiler_reads_it(tmp_path, name):
    text, source = "#pragma once\n+ 1\n", 'int a = 0\n#include "one.h"\n#include "two.h"\n;'
    project = Project(tmp_path / "project", {"a.c": source, "one.h": text})
    one, two = project.root / "one.h", project.root / "two.h"
    os.utime(one, (1000, 1000))
    # A link, a copy with another time, a copy with the same time, and another text.
    for content, time in [(None, 0), (text, 2000), (text, 1000), (text.replace("1", "2"), 1000), (None, 0)]:
        two.unlink(missing_ok=True)
        if content:
            two.write_text(content), os.utime(two, (time, time))
        else:
            two.symlink_to(one)
        outcome = project.build(compiler(name), "-c", "a.c")
        project.run(compiler(name), "-c", "a.c", "-o", "alone.o")
        assert code_and_data(project.root / "a.o") == code_and_data(project.root / "alone.o"), (content, time)
    assert outcome == "hit"


def test_an_import_is_bypassed(tmp_path):
    project = Project(tmp_path / "project", {"a.c": '#import "a.h"', "a.h": "int a;"})
    assert project.build("gcc", "-c", "a.c") == "bypass"


def verified(project, *words, status=0, **variables):
    """Returns how many entries were the same, different and not compared."""
    run = sys.executable, "-m", "kernelcache", "run", "--verify", "--report", "report.json", "--"
    project.run(*run, *LAUNCHER, *words, status=status, **variables)
    return verdicts_in(project.root / "report.json")


KERNEL = "__global__ void k(int* p) { *p = VALUE; }\n"
HOST = "int f() { return VALUE; }\n"


@pytest.mark.parametrize(
    ("name", "source", "options"),
    [
        ("g++", HOST, ["-g", "-gz"]),
        ("nvcc", KERNEL, ["-x", "cu"]),
        ("nvcc", f"namespace {{ {KERNEL} }} void* kept = (void*) k;", ["-x", "cu", "-ptx", "-lineinfo"]),
    ],
    ids=["g++ -g", "nvcc", "nvcc -ptx"],
)
def test_verify_passes_in_another_folder_and_names_a_wrong_output(tmp_path, name, source, options):
    first, second = two_nodes(tmp_path, source)
    # No key can see what this does to the compile itself.
    lines = f'case "$*" in *m.cpp*) set -- "$@" -DVALUE=$VALUE;; esac\nexec {compiler(name)} "$@"'
    mode = [] if "-ptx" in options else ["-c"]

    def command(project):
        return script(project.root / f"wrapped-{name}", lines), *options, *mode, project.root / "m.cpp"

    assert first.build(*command(first), VALUE=1) == "miss"
    assert verified(second, *command(second), VALUE=1) == [1, 0, 0]
    assert verified(second, *command(second), VALUE=2, status=1) == [0, 1, 0]
    assert "differs: m.cpp" in second.stderr


def test_verify_compares_an_output_with_a_packages_paths_only_where_they_are_the_same(tmp_path):
    first, second = two_nodes(tmp_path, WITHOUT["a package's messages"][0])
    first.build(*with_full_paths(first))
    assert [verified(project, *with_full_paths(project)) for project in (first, second)] == [[1, 0, 0], [0, 0, 1]]
