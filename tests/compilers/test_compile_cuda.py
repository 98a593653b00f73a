"""compile_cuda: every way that a header can come in, and what must not change the key."""

# ruff: noqa: F811
import codecs
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelcache as kc
from kernelcache.compilers.nvrtc import library, toolchain
from kernelcache.headers import freezing, installed
from kernelcache.headers.lexer import Scan
from kernelcache.headers.source import MAX_SOURCE_BYTES
from tests.artifacts import record_file, with_binary
from tests.compilers.projects import BASE, KERNEL, TEMPLATE, build, defines, project, toolkit, value_of, write  # noqa: F401
from tests.processes import run


def test_a_cubin_with_its_lowered_names(counted):
    names = ("scale<float>", "scale<double>")
    entry = build(TEMPLATE, name_expressions=names)
    assert (entry.name, entry.target, entry.binary[:4]) == ("scale", "sm_90", b"\x7fELF")
    assert entry.lowered_names == {"scale<float>": "_Z5scaleIfEvPT_", "scale<double>": "_Z5scaleIdEvPT_"}
    assert build(TEMPLATE, name_expressions=names[::-1], name="other", cache=kc.Cache()) == entry
    assert build(TEMPLATE, name_expressions=names[0]).id != entry.id
    assert counted("compiles") == 2


def test_an_error_carries_the_log_with_real_file_names_and_stores_nothing(counted):
    write("include/bad.h", "\nnot C++\n")
    with pytest.raises(kc.CompileError, match=r"include/bad\.h\(2\): error") as caught:
        build('#include "bad.h"', "-Iinclude")
    with pytest.raises(kc.CompileError, match=r"kernel\.cu\(1\): error.*VALUE"):
        build(KERNEL)
    assert "bad.h(2)" in caught.value.log
    assert len(kc.Cache()) == counted("bypassed") == 0


WAYS_IN = {
    **{
        " ".join(spelled): ("#include <v.h>", spelled) for spelled in (["-Iinc"], ["-I", "inc"], ["-I inc"], ["-I=inc"])
    },
    "--include-path=": ('#include "v.h"', ["--include-path=inc"]),
    "--include-path": ("#include <v.h>", ["--include-path", Path("inc/")]),
    "working directory": ('#include "inc/v.h"', []),
    "dots": ('#include "../project/other/../inc/v.h"', []),
    "dots from the path": ("#include <../inc/v.h>", ["-Iother"]),
    "absolute": ('#include "{project}/inc/v.h"', []),
    "beside a header": ("#include <inc/outer.h>", ["-I."]),
    "through a link": ("#include <outer.h>", ["-Ilink"]),
    "--pre-include=": ("", ["--pre-include=inc/outer.h"]),
    "-include": ("", ["-include", "v.h", "-Iinc"]),
    "odd spelling": ('/* a\n */ %: /**/ inc\\\nlude /* b */ "inc/\\\nv.h" // c', []),
    "after literals": (
        """__device__ char a[] = "/*", b = '"', c[] = R"x(")x"; __device__ int d = 1'0;\n#include "inc/v.h\"""",
        [],
    ),
    "conditional": ('#ifdef HIP\n#include <hip/absent.h>\n#include "/absent.h"\n#else\n#include "inc/v.h"\n#endif', []),
    "__has_include": ('#if defined(__has_include) && __has_include("inc/v.h")\n#include "inc/v.h"\n#endif', []),
    "after a lone quote": ('#if 0\n#error can\'t #include x from a/*.h\n#endif\n#include "inc/v.h"\n/* */', []),
    "after a u8 literal": ("""__device__ char c = u8'"', s[] = "/*";\n#include "inc/v.h"\n/* */""", []),
    "a cycle": ('#include "inc/ping.h"', []),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_an_edit_that_keeps_size_and_time_is_seen_by_a_running_process(project, counted, way):
    header = write("inc/v.h", defines(1))
    write("inc/outer.h", '#include "v.h"\n'), write("other/unused.h", ""), os.symlink("inc", "link")
    write("inc/ping.h", '#pragma once\nstruct Once {};\n#include "pong.h"\n')
    write("inc/pong.h", '#include "../inc/ping.h"\n#include "v.h"\n')
    lines, options = WAYS_IN[way]
    source = f"{lines}\n".replace("{project}", str(project)) + KERNEL
    first, status = build(source, *options), header.stat()
    write(header, defines(2))
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [value_of(first), value_of(build(source, *options))] == [1, 2]
    write(header, defines(1)), write("other/unused.h", "changed")
    assert build(source, *options) == first
    assert (counted("compiles"), counted("bypassed")) == (2, 0)


def test_a_file_looks_beside_itself_and_text_in_the_working_directory():
    source = write("src/k.cu", '#include "v.h"\n' + KERNEL)
    write("src/v.h", defines(1)), write("v.h", defines(2)), write("inc/v.h", defines(3))
    built = [build(source), build(source.read_text()), build(source, "-Iinc", "--no-source-include")]
    assert list(map(value_of, built)) == [1, 2, 3]


def test_a_new_header_that_shadows_another_or_was_missing_is_seen():
    source = f'#if __has_include(<v.h>)\n#include "v.h"\n#else\n{defines(1)}#endif\n{KERNEL}'
    found = [value_of(build(source, "-Ifirst", "-Isecond"))]
    for value, path in enumerate(["second/v.h", "first/v.h", "v.h"], 2):
        write(path, defines(value))
        found.append(value_of(build(source, "-Ifirst", "-Isecond")))
    assert found == [1, 2, 3, 4]


def test_two_headers_with_one_name_stay_apart():
    write("a/v.h", "#define A 1\n"), write("b/v.h", "#define B 2\n")
    write("a/a.h", '#include "v.h"\n'), write("b/b.h", '#include "v.h"\n')
    assert value_of(build(f'#include "a/a.h"\n#include "b/b.h"\n#define VALUE ({BASE} + A + B)\n{KERNEL}')) == 3


FOLDERS = ["", "a/", "b/", "a/sub/"]
INCLUDES = st.lists(
    st.sampled_from([f.format(n) for n in ("x.h", "y.h", "sub/x.h", "../x.h") for f in ('"{}"', "<{}>")]), max_size=3
)


@given(
    st.dictionaries(
        st.sampled_from([place + name for place in FOLDERS for name in ("x.h", "y.h")]), INCLUDES, min_size=3
    ),
    INCLUDES,
    st.lists(st.sampled_from(["-Ia", "-Ib", "-I.", "-Ia/sub", "--no-source-include"]), unique=True),
)
def test_headers_are_found_exactly_where_nvrtc_finds_them(project, counted, files, included, options):
    def lines(names):
        return "".join(f"#if __has_include({name})\n#include {name}\n#endif\n" for name in names)

    for each in project.iterdir():
        shutil.rmtree(each) if each.is_dir() else each.unlink()
    for number, (path, names) in enumerate(files.items()):
        write(path, f"#ifndef G{number}\n#define G{number}\n{number + 1},\n{lines(names)}-{number + 1},\n#endif\n")
    source = f"__device__ int order[] = {{\n{lines(included)}0}};\n"
    direct = library.compile_program(
        toolchain.find(None).path, library.Input(source.encode(), (*options, "-arch=sm_90"), name="k.cu")
    )
    assert build(source, *options).binary == direct.binary
    assert counted("bypassed") == 0


def test_text_that_only_looks_like_an_include_is_left_alone(counted):
    source = '// #include X\n/*\n#include Y __TIME__ */\n__device__ char text[] = R"(\n#include "v.h"\n)";\n'
    write("v.h", "")
    assert b'\n#include "v.h"\n' in build(source).binary
    assert counted("bypassed") == 0


def test_a_moved_project_hits_and_keeps_no_path_even_with_line_info(project, tmp_path, monkeypatch, counted):
    def build_here():
        write("src/k.cu", f'#include "{Path.cwd()}/inc/outer.h"\n{KERNEL}')
        return build(Path("src/k.cu").resolve(), f"-I{Path.cwd()}/inc", "-lineinfo", cache=kc.Cache())

    write("inc/outer.h", "#include <v.h>\n__device__ char where[] = __FILE__;\n"), write("inc/v.h", defines(1))
    first = build_here()
    monkeypatch.chdir(shutil.move(project, tmp_path / "moved elsewhere"))
    assert build_here() == first
    assert counted("compiles") == 1
    assert b"project" not in record_file(tmp_path / "cache", first.id).read_bytes().replace(first.binary, b"")


SAVED = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1")
    },
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_editors_save_them_give_the_same_cubin(way):
    def build_saved(encode):
        write("v.h", encode(f"// café\n#define VALUE \\\n {BASE + 1}\n"))
        return build(write("k.cu", encode(f'// größe\n#include "v.h"\n{KERNEL}')))

    plain, saved = build_saved(str.encode), build_saved(SAVED[way])
    assert saved.binary == plain.binary
    assert value_of(saved) == 1
    assert saved.id == plain.id or way == "latin-1"
    assert build("\ufeff" + defines(1) + KERNEL).binary == plain.binary


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        ('#include "v.h"\n__device__ char t[] = __TIME__;', []),
        ('#include "v.h"', ["-DWHEN=__DATE__"]),
        ('#define NAME "dated.h"\n#include NAME', []),
        ('??=include "v.h"', ["-std=c++14"]),
        ('#define NAME "v.h"\n#if __has_include(NAME)\n#include NAME\n#endif', []),
        ('#define HAS(x) __has_include(x)\n#define w v\n#if HAS(<w.h>)\n#endif\n#include "v.h"', []),
    ],
)
def test_what_no_key_can_cover_is_compiled_each_time_and_counted(counted, caplog, lines, options):
    caplog.set_level("INFO", "kernelcache")
    write("dated.h", '#include "v.h"\n__device__ char day[] = __DATE__;\n')
    for value in (1, 2):
        write("v.h", defines(value))
        assert value_of(build(f"{lines}\n{KERNEL}", *options)) == value
    assert (counted("bypassed"), counted("compiles"), len(kc.Cache())) == (2, 0, 0)
    assert "is not cached" in caplog.text


def test_an_installed_tree_is_identified_whole_and_not_by_its_place(toolkit, tmp_path, counted):
    source, root = f"#include <cuda_fp16.h>\n{KERNEL}", toolkit()
    first = build(source, f"-I{root}")
    assert first.recipe.data["headers"] == {}
    assert "installed headers cuda" in first.key.parts
    assert build(source, f"-I{shutil.copytree(root, tmp_path / 'cuda-13.0/include')}") == first
    status = (root / "inner.h").stat()
    os.utime(write(root / "inner.h", defines(2)), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert value_of(build(source, f"-I{toolkit()}")) == 2
    assert value_of(build(f'#include "{root}/inner.h"\n{KERNEL}')) == 2
    assert counted("bypassed") == 0


def test_a_tree_that_changes_under_a_process_does_not_poison_its_old_identity(toolkit, tmp_path, counted):
    source, root = f"#include <cuda_fp16.h>\n{KERNEL}", toolkit()
    untouched = shutil.copytree(root, tmp_path / "cuda/include")
    build(source, f"-I{root}", "-DFIRST"), write(root / "inner.h", defines(2))
    assert [value_of(build(source, f"-I{place}")) for place in (root, root, untouched)] == [2, 2, 1]
    assert counted("bypassed") == 1


def test_a_copy_of_the_toolkits_headers_in_a_project_is_the_users_own(toolkit):
    shutil.copytree(toolkit(), "include")
    for value in (2, 3):
        write("include/inner.h", defines(value))
        assert value_of(build(f"#include <cuda_fp16.h>\n{KERNEL}", "-Iinclude")) == value


def test_an_include_that_the_scan_overlooks_is_never_cached(monkeypatch, counted):
    monkeypatch.setattr(freezing, "scan", lambda text: Scan((), ""))
    write("v.h", defines(1))
    assert value_of(build(f'#include "v.h"\n{KERNEL}')) == 1
    assert (counted("bypassed"), len(kc.Cache())) == (1, 0)


def test_a_users_header_that_an_installed_one_includes_is_in_the_key(toolkit, counted):
    source, options = f"#include <cuda_fp16.h>\n{KERNEL}", ("-Iinc", f"-I{toolkit()}")
    write("inc/inner.h", defines(9))
    found = [value_of(build(source, *options))]
    for value in (2, 3):
        write("inc/shim.h", defines(value))
        found.append(value_of(build(source, *options)))
    assert found == [1, 2, 3]
    assert counted("bypassed") == 0


def test_a_wheels_record_gives_the_identity_that_reading_the_files_does(monkeypatch):
    tree = next(installed.installed_trees("cuda"))
    files = installed._stamps(tree.root)
    assert "cuda_fp16.h" in installed._recorded_hashes(tree, files)
    assert "cuda_fp16.h" not in installed._recorded_hashes(
        tree, files | {"cuda_fp16.h": (*files["cuda_fp16.h"][:2], 2**62)}
    )
    from_record = installed._content_digest(tree, files)
    monkeypatch.setattr(installed, "_recorded_hashes", lambda *_: {})
    assert installed._content_digest(tree, files) == from_record


def test_the_toolkits_headers_are_found_and_are_in_the_key_only_when_included():
    half = build("#include <cuda_fp16.h>\n__global__ void k(__half* p) { *p = __float2half(1); }")
    assert "installed headers cuda" in half.key.parts
    assert not build(defines(1) + KERNEL).recipe.data["trees"]


def test_why_names_an_edited_header_and_a_changed_define(cli):
    write("inc/outer.h", '#include "deep/v.h"\n')
    for value, option in ((1, "-DN=1"), (2, "-DN=1"), (2, "-DN=2")):
        write("inc/deep/v.h", defines(value))
        entry = build(f"#include <outer.h>\n{KERNEL}", "-Iinc", option, name="saxpy")
        differences = cli("why", "saxpy", "--json")[0]["differences"]
        assert [each["part"] for each in differences] == {
            1: [],
            2: ["header deep/v.h" if option == "-DN=1" else "options"],
        }[value]
    assert "options  -DN=1 -> -DN=2" in cli("why", "saxpy")
    assert defines(2) in cli("show", entry.id)


def test_a_recipe_rebuilds_after_its_files_are_gone(project, cli):
    write("inc/v.h", "#include <cuda_fp16.h>\n" + defines(1)), write("inc/pre.h", "")
    build(f"#include <v.h>\n{KERNEL}{TEMPLATE}", "-Iinc", "--pre-include=pre.h", name_expressions=["scale<int>"])
    shutil.rmtree("inc")
    assert cli("verify", "--recompile", "--json").items() >= {"checked": 1, "damaged": [], "not_rebuilt": {}}.items()


def test_a_cubin_that_differs_on_every_compile_is_not_called_damaged(cli):
    source = "namespace { __device__ int hidden; __global__ void k() { hidden = 1; } }"
    run("kc.compile_cuda(sys.argv[1], name_expressions='k', target='sm_90')", source)
    assert cli("verify", "--recompile", "--json").items() >= {"checked": 1, "damaged": []}.items()


def test_a_second_process_does_not_map_nvrtc():
    write("inc/v.h", "#include <cuda_fp16.h>\n" + defines(1))
    code = """
    entry = kc.compile_cuda(sys.argv[1], options="-I inc", target="9.0")
    print(json.dumps([entry.id, "libnvrtc" in open("/proc/self/maps").read()]))
    """
    (entry_id, mapped), warm = (run(code, f"#include <v.h>\n{KERNEL}")[0] for _ in range(2))
    assert mapped
    assert warm == [entry_id, False]


def test_many_threads(counted):
    write("v.h", "")
    with ThreadPoolExecutor(16) as pool:
        entries = list(
            pool.map(lambda turn: build(f'#include "v.h"\n{KERNEL}', "-D", f"VALUE={BASE + turn % 4 + 1}"), range(64))
        )
    assert list(map(value_of, entries)) == [1, 2, 3, 4] * 16
    assert counted("compiles") == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"source": Path("absent.cu")}, "absent.cu cannot be read"),
        ({"source": "src/k.cu"}, "pass Path"),
        ({"source": 3}, "text or"),
    ]
    + [
        ({"source": "int a;\0int b;"}, "NUL byte"),
        ({"options": ["-I"]}, "-I needs a value"),
        ({"options": [3]}, "strings"),
    ]
    + [
        ({"target": "cpu"}, "needs a GPU target"),
        ({"options": ["-arch=sm_80"]}, "sm_80, sm_90"),
        ({"options": "-D'a"}, "quotation"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(kc.ArgumentError, match=cause):
        kc.compile_cuda(**{"source": "", "target": "sm_90"} | arguments)


def test_a_source_past_the_limit_is_refused_unread():
    os.truncate(write("huge.cu", ""), MAX_SOURCE_BYTES + 1)
    with pytest.raises(kc.ArgumentError, match="larger than the 256 MiB"):
        build(Path("huge.cu"))


def test_the_target_can_come_from_the_options_or_the_device(simulator):
    assert [build("", *options, target=None).target for options in ([], ["-arch", "sm_80"])] == ["sm_90", "sm_80"]


def test_load_gives_functions_on_the_current_device_and_rebuilds_what_is_refused(simulator, folder, counted):
    entry = build(defines(1) + KERNEL)
    with_binary(record_file(folder, entry.id), entry.id, b"not a cubin")
    cache, result = kc.Cache(), simulator.to_device(np.zeros(1, "int32"))
    for _ in range(2):
        module = kc.load(build(defines(1) + KERNEL, cache=cache), cache=cache)
    module.get_function("kc_k")((1, 1), (1,), (np.uint64(result.data.ptr),))
    assert simulator.to_host(result)[0] == BASE + 1
    assert (counted("compiles"), counted("disk_hits"), len(simulator.loads)) == (2, 0, 1)
    with pytest.raises(kc.ArgumentError, match="has no kernel 'absent'"):
        module.get_function("absent")
    with pytest.raises(kc.ArgumentError, match="compiled for sm_80, and cuda:0 is sm_90"):
        kc.load(build("", target="sm_80"))


@pytest.mark.gpu
def test_a_template_runs_on_a_gpu(cupy_on_gpu):
    x = cupy_on_gpu.full(1, 1.5, "float32")
    kc.load(kc.compile_cuda(TEMPLATE, name_expressions=["scale<float>"])).get_function("scale<float>")((1,), (1,), (x,))
    assert float(x[0]) == 3
