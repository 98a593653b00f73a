"""Inputs that NVRTC's list of headers leaves out: pasted questions, other names of a header, and paths."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import kernelcache as kc
from kernelcache.compilers.nvrtc import library, toolchain
from kernelcache.headers import inline_assembly
from tests.compilers.projects import (  # noqa: F401
    BASE,
    COMPUTED,
    KERNEL,
    build,
    defines,
    either_way,
    project,
    toolkit,
    value_of,
    write,
)
from tests.nodes import FreshNode, script
from tests.verdicts import verdicts_on

MACROS = "#define CAT(a, b) a##b\n#define THEN(a, b) CAT(a, b)\n"


def alone(source, *options, name="kernel.cu"):
    given = library.Input(source.encode(), (*options, "-arch=sm_90"), name=name)
    return library.compile_program(toolchain.find(None).path, given).binary


@pytest.mark.parametrize(
    ("start", "condition"),
    [
        (MACROS, 'CAT(__has_, include)("opt.h")'),
        (MACROS, "THEN(_, THEN(_, THEN(has, THEN(_, include))))(<opt.h>)"),
        (MACROS + '#define OPT(n) OPT_##n\n#define OPT_1 CAT(__has_inc, lude)("opt.h")\n', "OPT(1)"),
        (MACROS + COMPUTED, 'CAT(__has_, include)("opt.h")'),
        (MACROS.replace("##", "%:%:") + COMPUTED, 'CAT(__has_, include)("opt.h")'),
        ("#include <cuda_fp16.h>\n", 'CAT(__has_, include)("opt.h")'),
        ("#include <cuda_fp16.h>\n", 'CAT(TH, ERE)("opt.h")'),
        ("#include <cuda_fp16.h>\n", "THERE(<opt.h>)"),
    ],
)
def test_a_question_that_macros_put_together_gives_what_nvrtc_alone_gives(toolkit, start, condition):  # noqa: F811
    write("v.h", ""), write(toolkit() / "cuda_fp16.h", MACROS + "#define THERE(x) __has_include(x)\n")
    source, options = (
        f"{start}#if {condition}\n{defines(2)}#else\n{defines(1)}#endif\n{KERNEL}",
        ("-I.", f"-I{toolkit()}"),
    )
    for value in (2, 1, 2):
        write("opt.h", "") if value == 2 else os.remove("opt.h")
        entry = build(source, *options, cache=kc.Cache())
        assert (value_of(entry), entry.binary) == (value, alone(source, *options))


def test_pasting_that_cannot_make_a_question_is_cached_as_a_copy():
    entry = build(
        f"{MACROS}#define LEVEL_1 1\n#if CAT(LEVEL_, 1) && !__has_include(<opt.h>)\n{defines(1)}#endif\n{KERNEL}"
    )
    assert entry.recipe.kind == "cuda"


@pytest.mark.parametrize("start", ["", COMPUTED])
def test_a_pasted_clock_is_bypassed(counted, start):
    write("v.h", "")
    build(f"{start}{MACROS}__device__ char when[] = THEN(__, THEN(TI, THEN(ME, __)));", "-I.")
    assert (counted("bypassed"), len(kc.Cache())) == (1, 0)


def test_a_template_librarys_single_letters_are_no_clock(counted):
    write("v.h", "#define RESERVED(x) __##x##__\ntemplate <class D, class A, class T, class E> struct Tile;")
    build(COMPUTED, "-I.")
    assert counted("bypassed") == 0


def test_a_header_that_hides_one_whose_name_has_many_pieces_is_seen():
    write("inc/abcde/v.h", f"#pragma once\n{defines(1)}"), write("first/unused.h", "")
    source = f"#include <v.h>\n#define P(p, q, r, s, t) <p##q##r##s##t/v.h>\n#include P(a, b, c, d, e)\n{KERNEL}"
    options = "-Ifirst", "-Iinc", "-Iinc/abcde"
    assert value_of(build(source, *options)) == 1
    write("first/abcde/v.h", f"#undef VALUE\n{defines(2)}")
    assert value_of(build(source, *options)) == 2


def test_a_link_by_which_a_macro_reached_a_header_again_is_followed(either_way, counted):  # noqa: F811
    write("inc/one/v.h", f"#pragma once\n{defines(1)}"), write("inc/two/v.h", f"#undef VALUE\n{defines(2)}")
    source = f"#include <one/v.h>\n#define IN(folder) <folder/v.h>\n#include IN(link)\n{KERNEL}"
    for value, folder in ((1, "one"), (2, "two"), (1, "one")):
        Path("inc/link").unlink(missing_ok=True), os.symlink(folder, "inc/link")
        assert value_of(build(source, "-Iinc")) == value
    assert (counted("compiles"), counted("bypassed")) == (2, 0)


@pytest.mark.parametrize("twin", ["a/other.h", "b/one.h"])
def test_a_twin_of_a_header_with_pragma_once_is_read_as_nvrtc_reads_it(either_way, twin):  # noqa: F811
    source = f"constexpr int VALUE = {BASE}\n#include <a/one.h>\n#include <{twin}>\n;\n{KERNEL}"
    for make in (os.symlink, shutil.copy, shutil.copy2, os.link, None):
        shutil.rmtree("inc", ignore_errors=True)
        write("inc/a/one.h", "#pragma once\n+ 1\n"), write("inc/a/other.h", "#pragma once\n+ 1\n")
        if make:
            os.mkdir("inc/b"), Path("inc", twin).unlink(missing_ok=True)
            make(os.path.abspath("inc/a/one.h"), f"inc/{twin}")
        else:
            os.symlink("a", "inc/b")
        assert value_of(build(source, "-Iinc")) == value_of(SimpleNamespace(binary=alone(source, "-Iinc")))


def test_a_pasted_name_with_an_unusual_ending_is_in_the_key(either_way):  # noqa: F811
    for value in (1, 2):
        write("inc/v.table", defines(value))
        assert value_of(build(f"#define NAME(ending) <v.ending>\n#include NAME(table)\n{KERNEL}", "-Iinc")) == value


def test_a_running_process_sees_an_edit_to_an_installed_header(toolkit):  # noqa: F811
    source, root = f"#include <cuda_fp16.h>\n{KERNEL}", toolkit()
    for value in (1, 2, 1):
        write(root / "inner.h", defines(value))
        assert value_of(build(source, f"-I{root}")) == value


def test_nothing_is_stored_if_a_file_that_is_asked_for_is_there_only_during_the_compile(monkeypatch, counted):
    real = toolchain.Nvrtc.compile

    def compile_with_the_file(*arguments):
        write("inc/opt.h", "")
        try:
            return real(*arguments)
        finally:
            os.remove("inc/opt.h")

    write("inc/v.h", "")
    source = f"{COMPUTED}#if __has_include(<opt.h>)\n{defines(2)}#else\n{defines(1)}#endif\n{KERNEL}"
    with monkeypatch.context() as patch:
        patch.setattr(toolchain.Nvrtc, "compile", compile_with_the_file)
        assert value_of(build(source, "-Iinc")) == 2
    assert value_of(build(source, "-Iinc")) == 1
    assert counted("bypassed") == 1


@pytest.mark.parametrize(
    ("header", "compiles"),
    [
        ("__device__ char where[] = __FILE__;", 2),
        ("#define HERE __FILE__\n__device__ int length = sizeof HERE;", 2),
        ("__global__ void k(int x) { assert(x); }", 2),
        ('__global__ void k() { printf("%s:%d", __FILE__, __LINE__); }', 2),
        ('#define HERE __FILE__\ntemplate <int> void unused() { assert(0); printf("%s:%d", __FILE__, __LINE__); }', 1),
    ],
)
def test_a_kernel_from_real_files_never_gets_another_folders_path(project, counted, header, compiles):  # noqa: F811
    write("one/v.h", header), shutil.copytree("one", "the other")
    for folder in ("one", "the other", "the other"):
        options = f"-I{project / folder}", "-default-device"
        assert build(COMPUTED, *options).binary == alone(COMPUTED, *options)
    assert (counted("compiles"), counted("bypassed")) == (compiles, 0)


@pytest.mark.parametrize(
    ("code", "is_in_doubt"),
    [
        ('int f(void) __asm__("" "f64"); char s[] = "asm(x)";', False),
        (r'asm volatile("{ .reg .pred p;\n\t ld.global.%1 %0; }" : "=r"(x));', False),
        ('asm goto(".pushsection .data\\n.long 1b - .\\n.popsection" :::: out);', False),
        (r'asm(".%c0 \"data\"" :: "i"(incbin));', True),
        ('extern int start __asm__(".inc");', True),
        ('asm(R"(label:.incbin "data")");', True),
        ("asm(DIRECTIVE);", True),
        ("__asm { nop }", True),
    ],
)
def test_assembly_is_trusted_only_if_it_cannot_spell_a_directive_that_reads(code, is_in_doubt):
    assert bool(inline_assembly.doubt_in(code)) == is_in_doubt


VERIFIED_JOB = """
import os, pathlib, sys
import kernelcache as kc
from kernelcache.compilers.nvrtc import toolchain

# As a compiler would that heeds something which no key covers.
real = toolchain.Nvrtc.compile
toolchain.Nvrtc.compile = lambda nvrtc, text, options, *rest: real(nvrtc, text, (sys.argv[1], *options), *rest)
here = pathlib.Path(__file__).parent
(here / "v.h").write_text("namespace { __device__ int n; __global__ void k() { n = VALUE; } }")
for start in ("#include <v.h>", "#define NAME <v.h>\\n#include NAME"):
    kc.compile_cuda(start, options=[f"-I{here}", "-lineinfo"], name_expressions="k", target="sm_90")
"""


@pytest.mark.slow
def test_verify_passes_on_a_fresh_node_and_names_wrong_cubins(tmp_path):
    job = script(tmp_path, VERIFIED_JOB)
    first, second = (FreshNode(tmp_path / name, job, remote=tmp_path / "remote") for name in ("first", "second"))
    first.run("-DVALUE=1")
    assert verdicts_on(second, "-DVALUE=1") == (0, [2, 0, 0])
    assert verdicts_on(second, "-DVALUE=2") == (1, [0, 2, 0])
