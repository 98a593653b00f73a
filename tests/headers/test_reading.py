"""The lexer and the __has_include solver, held against what gcc and NVRTC make of the same text."""

import subprocess
from pathlib import Path

import pytest

from kernelcache.compilers.nvrtc import library, toolchain
from kernelcache.errors import CompileError, Uncacheable
from kernelcache.headers import lexer
from kernelcache.headers.probes import find_probes
from kernelcache.integrations.launcher.survey import read_repeatable

INCLUDE = '#include "v.h"\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("v.h").write_text("#error it is there\n")


def gcc_says(text, *options):
    words = ["gcc", "-xc++", *options, "-I.", "-fsyntax-only", "-"]
    return subprocess.run(words, input=text, capture_output=True, text=True, check=False).stderr


def nvrtc_says(text):
    try:
        library.compile_program(toolchain.find(None).path, library.Input(text.encode(), ("-I.", "-arch=sm_90")))
    except CompileError as error:
        return error.log
    return ""


SPELLINGS = {
    "form feeds": '#\finclude\v"v.h"\n',
    "a digraph over two lines": '%\\\n:include "v.h"\n',
    "blanks after a backslash": '#inc\\ \nlude "v.h"\n',
    "the same in a comment": f"// a\\ \f\n{INCLUDE}",
    "two backslashes": f"// a\\\\\n\n{INCLUDE}",
    "in a comment": f"/*\n{INCLUDE}*/\n",
    "after a comment": f"/*\n*/ {INCLUDE}",
    "a lone quote": f"#if 0\ncan't a/*.h\n#endif\n{INCLUDE}/* */\n",
    "a lone quote between hex digits": f"#if 0\n#error we'd a/*.h\n#endif\n{INCLUDE}/* */\n",
    "a lone double quote": f'#if 0\nsay " a/*.h\n#endif\n{INCLUDE}/* */\n',
    "a literal after a word": f"#define Q case'a': /*\n{INCLUDE}*/\n",
    "a literal after a digit": f"#define Q u8'a' /*\n{INCLUDE}*/\n",
    "digit separators": f"#define Q 1'000'0 + 0xa'b /* '\n{INCLUDE}// */\n",
    "a string after a separator": f"#define Q 0xa'b, \"'/*\"\n{INCLUDE}// */\n",
    "a raw string with a comment's start": f'#define Q u8R"x(")/*)x"\n{INCLUDE}// */\n',
    "a word that ends as a raw string begins": f'#define A COLOUR"("\n{INCLUDE}#define B ")"\n',
}


@pytest.mark.parametrize("way", SPELLINGS)
def test_an_include_is_found_exactly_where_the_compiler_finds_it(way):
    text = SPELLINGS[way]
    plain, gnu = text.encode(), lexer.gnu_text(text.encode())
    by_nvrtc = "it is there" in nvrtc_says(text)
    by_gcc = "it is there" in gcc_says(text) + gcc_says(text, "-xc", "-std=c11")
    assert bool(lexer.directives_of(plain).includes) == bool(lexer.scan(plain).references) == by_nvrtc
    assert bool(lexer.directives_of(gnu).includes) == by_gcc
    assert lexer.includes_anywhere(gnu)[0] or not by_gcc


@pytest.mark.parametrize("start", ['#define R\nconst char* a = R"(";', "#define A 1'0 /* '"])
def test_a_directive_that_only_an_older_standard_has_counts_for_gcc(start):
    text = f'{start}\n#/**/include "v.h"\n#define B ")" // */\n'
    assert "it is there" in gcc_says(text, "-xc", "-std=c11")
    assert "it is there" not in gcc_says(text)
    assert lexer.directives_of(lexer.gnu_text(text.encode())).includes == [("v.h", True)]
    assert lexer.directives_of(text.encode()).includes == []


def test_what_follows_a_warning_counts_as_clang_reads_it():
    text = '#warning remove a/*.h\n#if __has_include("v.h")\n#endif\nauto when = __DATE__;\n/* */\n'
    file = lexer.directives_of(lexer.gnu_text(text.encode()))
    assert [each.header.name for each in find_probes({0: file}).asked] == ["v.h"]
    assert file.hazards == ["__DATE__"]


GLUED = ["'a'R", "'a'LR", '"a"R', 'R"(a)"R', "1.R", "1e+R", "1e-u8R"]


@pytest.mark.parametrize("start", [*(f'{each}"("' for each in GLUED), 'R"x(a)\\\nx" /* )x"'])
def test_a_raw_string_that_hides_a_directive_only_from_the_lexer_is_refused(start):
    text = f'#define A {start}\n{INCLUDE}#define B ")" // */\n'
    assert "it is there" in nvrtc_says(text)
    assert lexer.UNCLEAR_RAW_STRING in lexer.scan(text.encode()).unknowable
    assert lexer.UNCLEAR_RAW_STRING in lexer.directives_of(text.encode()).hazards
    with pytest.raises(Uncacheable, match="raw string"):
        read_repeatable(text.encode(), "it")


def test_an_unclear_raw_string_is_refused_after_the_last_include_too():
    assert (
        lexer.UNCLEAR_RAW_STRING in lexer.scan(b"""#define A 'a'R"("\nauto a = CAT(__DA, TE__);\n// )" """).unknowable
    )


def test_ordinary_raw_strings_are_not_refused():
    text = f'auto a = f(R"(a\\\nb)", code+R"x(")x", "a" R"(b)", u8R"(c)");\n{INCLUDE}'.encode()
    assert not lexer.scan(text).unknowable
    assert not lexer.directives_of(text).hazards
    assert read_repeatable(text, "it").includes


WRAPPER = "#define HAS(x) __has_include(x)\n"
THEN = "\n#error it is there\n#endif\n"
# Each has the name that is asked for, or None if it cannot be known.
QUESTIONS = {
    "two slashes": (f"#if __has_include(<.//v.h>){THEN}", ".//v.h"),
    "an alias of a wrapper": (f"{WRAPPER}#define ALIAS HAS\n#if ALIAS(<v.h>){THEN}", "v.h"),
    "a named list of arguments": (f"#define HAS(x...) __has_include(x)\n#if HAS(<v.h>){THEN}", "v.h"),
    "a name behind two macros": (f'#define A B\n#define B "v.h"\n#if __has_include(A){THEN}', "v.h"),
    "a direct name, which is not expanded": (f"#define v w\n#if __has_include(<v.h>){THEN}", "v.h"),
    "outside an #if": ('static_assert(!__has_include("v.h"), "it is there");', "v.h"),
    "a wrapper outside an #if": (f'{WRAPPER}static_assert(!HAS("v.h"), "it is there");', "v.h"),
    "beside a string that names it": (f'#if __has_include("v.h"){THEN}auto s = "__has_include";', "v.h"),
    "a macro in a macro's name": (f"#define NAME <stem.h>\n#define stem v\n#if __has_include(NAME){THEN}", None),
    "a call in the name": (f"{WRAPPER}#define F(x) x\n#if HAS(<F(v).h>){THEN}", None),
    "a later argument": (f'#define HAS(a, ...) __has_include(__VA_ARGS__)\n#if HAS("no.h", "v.h"){THEN}', None),
    "pasted by a digraph": (f'#define CAT(a, b) a%:%:b\n#if CAT(__has_, include)("v.h"){THEN}', None),
}


@pytest.mark.parametrize("way", QUESTIONS)
def test_a_question_that_the_compilers_answer_is_found_or_refused(way):
    text, name = QUESTIONS[way]
    assert "it is there" in gcc_says(text)
    assert "it is there" in nvrtc_says(text)
    for read in (text.encode(), lexer.gnu_text(text.encode())):
        files = {0: lexer.directives_of(read)}
        if name:
            assert {each.header.name for each in find_probes(files, follows_names=True).asked} == {name}
        else:
            with pytest.raises(Uncacheable, match=r"computed|paste"):
                find_probes(files, follows_names=True)


def test_lines_that_are_skipped_for_speed_change_no_directive():
    text = (
        b'/* starts\n#define IN_A_COMMENT\nmore\n*/ #define A 1 /* goes\non */ + 2\nchar b[] = "/*";\n'
        b'// /*\n/*/\n#define IN_ANOTHER\n*/\n#include "v.h"\nint c;\n#if A\n#include NAME\n#endif'
    )
    for read in (text, lexer.gnu_text(text)):
        file = lexer.Directives(read)
        assert [(each.name, each.body.split()) for each in file.macros] == [("A", ["1", "+", "2"])]
        assert (file.includes, file.conditions, file.computed) == ([("v.h", True)], ["A"], ["NAME"])
