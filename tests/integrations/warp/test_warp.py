"""The Warp adapter, on fresh nodes. Warp's own clang, NVRTC and libmathdx really compile, and CPU modules run."""

import stat
from importlib.util import find_spec
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.errors import Uncacheable
from kernelcache.headers.disk import Disk
from kernelcache.integrations.warp import headers
from tests.nodes import FreshNode, script
from tests.processes import require
from tests.verdicts import verdicts_on

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TINY_JOB = """
import warp as wp
wp.config.log_level = wp.LOG_WARNING
wp.config.use_precompiled_headers = False
wp.set_module_options({"enable_backward": False, "optimization_level": 0})

@wp.kernel
def fill(out: wp.array(dtype=int)):
    out[0] = 41

out = wp.zeros(1, dtype=int, device="cpu")
wp.launch(fill, 1, [out], device="cpu")
print(out.numpy()[0])
"""
HEADER_JOB = """
import pathlib, sys, warp as wp
folder = pathlib.Path(__file__).with_name("include")
(folder / "deep").mkdir(parents=True, exist_ok=True)
(folder / "mine.h").write_text('#include "deep/value.h"')
(folder / "deep/value.h").write_text(f"#define VALUE {sys.argv[1]}\\n")
(folder / "unrelated.log").write_text(__file__)
include = '#include <mine.h>'
options = wp.ModuleBuildOptions(extra_cpu_include_dirs=[folder], extra_cpu_preamble=include)
wp.set_module_options({"extra_build_options": options, "enable_backward": False, "optimization_level": 0})
wp.config.use_precompiled_headers = False
exec("".join(sys.argv[2:]))

@wp.func_native("return VALUE;")
def value() -> int: ...

@wp.kernel
def fill(out: wp.array(dtype=int)):
    out[0] = value()

out = wp.zeros(1, dtype=int, device="cpu")
wp.launch(fill, 1, [out], device="cpu")
print(out.numpy()[0])
"""
EDITING_JOB = """
import pathlib, re, sys, warp as wp
here = pathlib.Path(__file__).parent
header, include = here / "value.h", '#include "value.h"'
options = wp.ModuleBuildOptions(
    extra_cuda_include_dirs=[here], extra_cuda_preamble=include, extra_build_dependencies=[header]
)

@wp.func_native("return value();")
def read() -> int: ...

@wp.kernel(enable_backward=False)
def fill(out: wp.array(dtype=int)):
    out[0] = read()

for step, value in enumerate(sys.argv[1:]):
    if value == "off":
        wp.config.cache_kernels = False
        continue
    header.write_text(f"__device__ inline int value() {{ return {value}; }}")
    wp.set_module_options({"extra_build_options": options})
    wp.compile_aot_module(__name__, arch=90, use_ptx=True, module_dir=here / str(step))
    (ptx,) = (here / str(step)).glob("*.ptx")
    print("returns", *set(re.findall("111111|222222", ptx.read_text())))
"""
CUTILE_JOB = """
import pathlib, sys, warp as wp
from warp._src import cutile
here = pathlib.Path(__file__).parent
(here / "value.h").write_text(f"__device__ inline int value() {{ return {sys.argv[1]}; }}")
options = wp.ModuleBuildOptions(extra_cuda_include_dirs=[here], extra_cuda_preamble='#include "value.h"')
wp.set_module_options({"extra_build_options": options})

@wp.func_native("return value();")
def read() -> int: ...

@wp.func
def exported() -> int:
    return read()

wp.init()
source = cutile._codegen_warp_source(exported, 32) + 'extern "C" __device__ int entry() { return value(); }'
path = cutile._compile_ltoir(source, "entry", "sm_90", cutile._ltoir_build_options(exported))
print("code", hash(tuple(pathlib.Path(path).read_bytes())))
"""
TILE_JOB = """
import hashlib, pathlib, warp as wp
wp.set_module_options({"enable_backward": False, "block_dim": 32})

@wp.kernel
def spectrum(x: wp.array2d(dtype=wp.vec2f)):
    tile = wp.tile_load(x, shape=(1, 64))
    wp.tile_fft(tile)
    wp.tile_store(x, tile)

wp.compile_aot_module(__name__, arch=90, use_ptx=True)
for path in sorted(pathlib.Path(wp.config.kernel_cache_dir).rglob("*.*")):
    if path.suffix != ".cu":
        print("file", path.name, hashlib.sha256(path.read_bytes()).hexdigest())
"""
BROKEN_JOB = """
import warp as wp

@wp.func_native("this is not C++")
def broken(): ...

@wp.kernel
def kernel():
    broken()

try:
    wp.compile_aot_module(__name__, arch=90)
except Exception as error:
    print(repr(error))
"""
# These go into HEADER_JOB, and change what Warp's clang does.
WITH_CLANG = "import warp._src.context as c; wp.init(); llvm = c.runtime.llvm; real = llvm.wp_compile_cpp\n"
# As a compiler would that heeds something which no key covers.
ODD_CLANG = 'llvm.wp_compile_cpp = lambda source, *rest: real(source.replace(b"return VALUE", b"return 7"), *rest)'
EDIT_AND_BACK = """
def edited(*given, header=folder / "deep/value.h"):
    text = header.read_text()
    header.write_text("#define VALUE 44")
    status = real(*given)
    header.write_text(text)
    return status
llvm.wp_compile_cpp = edited
"""
NEWER_WARP = """
import warp._src.build as build
build.build_cuda = lambda cu_path, arch, output_path, *, pch_dir, prelude_file=None: None
"""


@pytest.fixture(autouse=True)
def _has_warp():
    require(find_spec("warp"), "Warp is missing; `make test-frameworks` installs it")


def counts(report):
    return report["hits"], report["misses"], report["bypassed"]


def lines(output, start):
    found = [line for line in output.splitlines() if line.startswith(start)]
    assert found
    return found


def own_files(node):
    """Lists the files in Warp's own folder, with their modes."""
    folder = node.root / "home/.cache/warp"
    return {str(path.relative_to(folder)): stat.filemode(path.stat().st_mode) for path in folder.rglob("*")}


def test_the_adapter_conforms(tmp_path):
    kc.check_adapter("warp", script(tmp_path, TINY_JOB), unknown_version=NEWER_WARP)


@pytest.mark.gpu
def test_warps_own_example_compiles_nothing_on_a_fresh_node_with_a_gpu(cupy_on_gpu, tmp_path):
    job, remote = HERE / "warp_example.py", tmp_path / "remote"
    first, second = (
        FreshNode(tmp_path / "first", job, remote=remote),
        FreshNode(tmp_path / "second", job, remote=remote),
    )
    without = first.run("cuda:0", cached=False)
    (cold_output, cold), (warm_output, warm) = first.run_reported("cuda:0"), second.run_reported("cuda:0")
    assert (counts(cold), counts(warm)) == ((0, 1, 0), (1, 0, 0))
    assert lines(cold_output, "heights") == lines(warm_output, "heights") == lines(without, "heights")


@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_gpu_node_uses_the_cubin_of_a_prewarmed_aot_script(tmp_path, device, request):
    arch = "90" if device == "stand-in" else request.getfixturevalue("cupy_on_gpu").cuda.Device(0).compute_capability
    builder, bundle = FreshNode(tmp_path / "builder", HERE / "warp_aot.py"), tmp_path / "job.kcb"
    # This fills Warp's own folder, which must not keep the module out of the bundle.
    without, files = builder.run(arch, cached=False), own_files(builder)
    builder.kernelcache("prewarm", "--target", f"sm_{arch}", "-o", bundle, "--", builder.python, builder.script, arch)
    fresh = FreshNode(tmp_path / "fresh node", HERE / "warp_aot.py", strict=True)
    fresh.environment["KERNELCACHE_BUNDLES"] = str(bundle)
    fresh.move_the_environment()
    # The generated source has each function's path and line in its comments.
    Path(fresh.script).write_text("\n\n" + Path(fresh.script).read_text())
    output, report = fresh.run_reported(arch, device)
    assert counts(report) == (1, 0, 0)
    assert lines(output, "cubin") == lines(without, "cubin")
    assert [(each["name"], each["origin"]) for each in report["events"]] == [("__main__", "warp")]
    assert own_files(fresh) == own_files(builder) == files != {}
    assert verdicts_on(fresh, arch, device) == (0, [1, 0, 0])


def test_warps_own_folder_serves_no_stale_module_a_warm_node_fills_a_remote_and_verify_sees_a_difference(tmp_path):
    job = script(tmp_path, HEADER_JOB)
    node, fresh = (FreshNode(tmp_path / name, job, remote=tmp_path / "remote") for name in ("node", "fresh"))
    assert node.run("41", cached=False).endswith("\n41\n")
    assert node.run("42").endswith("\n42\n")
    # The extra folder lies at another path here.
    output, report = fresh.run_reported("42")
    assert (output.split()[-1], counts(report)) == ("42", (1, 0, 0))
    assert verdicts_on(fresh, "42", WITH_CLANG, ODD_CLANG) == (1, [0, 1, 0])
    assert "differs: __main__ (warp" in fresh.stderr
    # Warp's folder does not serve a module that is bypassed either.
    output, report = node.run_reported("43", WITH_CLANG, EDIT_AND_BACK)
    assert (output.split()[-1], counts(report)) == ("44", (0, 0, 1))
    assert report["events"][0]["cause"] == "changed_input"
    # Root can write anywhere, so only the answer is replaced.
    read_only = (
        "import os; os.access = lambda path, mode, real=os.access: '.cache/warp' not in str(path) and real(path, mode)"
    )
    before = {path: path.read_bytes() for path in node.root.rglob("*.o")}
    assert node.run("42", read_only).endswith("\n42\n")
    assert {path: path.read_bytes() for path in node.root.rglob("*.o")} == before


def test_a_module_never_gets_another_nodes_path(tmp_path):
    job, value = script(tmp_path, HEADER_JOB), "length\nconst int length = sizeof __FILE__;"
    first = FreshNode(tmp_path / "one", job, remote=tmp_path / "remote")
    assert int(first.run(value).split()[-1]) == len(f"{first.root}/job/include/deep/value.h") + 1
    with pytest.raises(AssertionError, match="held paths"):
        FreshNode(tmp_path / "the other", job, remote=tmp_path / "remote", strict=True).run(value)


@pytest.mark.interpreter
def test_a_header_that_is_edited_within_a_process_is_stored_as_edited_and_cache_kernels_is_obeyed(tmp_path):
    job, bundle = script(tmp_path, EDITING_JOB), tmp_path / "job.kcb"
    first, fresh = FreshNode(tmp_path / "first", job), FreshNode(tmp_path / "fresh", job, strict=True)
    output = first.kernelcache("run", "--record", bundle, "--", first.python, first.script, "111111", "222222")
    assert lines(output, "returns") == ["returns 111111", "returns 222222"]
    fresh.environment["KERNELCACHE_BUNDLES"] = str(bundle)
    output, report = fresh.run_reported("222222", "off", "222222")
    assert lines(output, "returns") == ["returns 222222"] * 2
    assert counts(report) == (1, 0, 1)
    assert report["events"][-1]["reason"] == "wp.config.cache_kernels is off"


def test_a_function_for_cutile_follows_its_headers(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, CUTILE_JOB))
    (first, _), (edited, _), (again, report) = (node.run_reported(value) for value in ("1", "2", "1"))
    assert lines(first, "code") == lines(again, "code") != lines(edited, "code")
    assert report["misses"] == 0


def test_the_libmathdx_code_of_a_tile_operation_and_ptx_are_prewarmed_too(tmp_path):
    job, bundle = script(tmp_path, TILE_JOB), tmp_path / "job.kcb"
    builder, fresh = FreshNode(tmp_path / "builder", job), FreshNode(tmp_path / "fresh node", job, strict=True)
    # PTX for sm_90 serves a later GPU.
    cold = builder.kernelcache("prewarm", "--target", "sm_100", "-o", bundle, "--", builder.python, builder.script)
    fresh.environment["KERNELCACHE_BUNDLES"] = str(bundle)
    warm, report = fresh.run_reported()
    assert counts(report) == (2, 0, 0)
    assert any(".lto " in line for line in lines(warm, "file"))
    assert lines(warm, "file") == lines(cold, "file")
    # Neither is taken from Warp's folder, which now has both.
    for path in (fresh.root / "home/.cache/warp").rglob("*.lto"):
        path.write_bytes(b"stale")
    # Stale code would give the module another key, which strict mode refuses.
    _, report = fresh.run_reported()
    assert counts(report) == (2, 0, 0)


def test_a_module_that_does_not_compile_raises_warps_own_exception(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, BROKEN_JOB))
    assert node.run().splitlines()[-1] == "Exception('CUDA kernel build failed with error code 6')"
    assert not list(node.root.rglob("*.kce"))


class TestHeaders:
    @pytest.fixture
    def reach(self, tmp_path):
        for name in ("beside", "native", "extra", "later"):
            (tmp_path / name).mkdir()
        (tmp_path / "native/builtin.h").write_text("#if 0\n#include <optional.h>\n#endif\n")
        beside, *folders = (str(tmp_path / name) for name in ("beside", "native", "extra", "later"))
        return lambda text, by_clang=True: headers.reachable(text, beside, folders, Disk(), by_clang=by_clang).lines

    @pytest.mark.parametrize("added", ["beside/builtin.h", "extra/optional.h", "extra/mine.h", "later/probed.h"])
    def test_a_new_file_that_could_be_read_changes_them(self, reach, tmp_path, added):
        (tmp_path / "later/mine.h").write_text('#include "mine.h"\n#if __has_include(<probed.h>)\n#endif\n')
        source = b'#include "builtin.h"\n#include <mine.h>\n'
        before = reach(source)
        (tmp_path / "extra/unused.h").write_text("int unused;")
        assert reach(source) == before
        (tmp_path / added).write_text("int added;")
        assert reach(source) != before

    @pytest.mark.parametrize(
        "text",
        [
            "#include NAME",
            "auto when = __TIME__;",
            "#include_next <mine.h>",
            '#import "v.h"',
            '#warning a/*.h\n#include "v.h"\n// */',
        ],
    )
    def test_one_whose_inputs_cannot_be_known_is_a_bypass_that_names_it(self, reach, tmp_path, text):
        (tmp_path / "extra/mine.h").write_text(text)
        with pytest.raises(Uncacheable, match=r"in mine\.h"):
            reach(b"#include <mine.h>")

    def test_blanks_after_a_backslash_are_read_as_each_compiler_reads_them(self, reach):
        split, commented = b'#inc\\ \nlude "v.h"', b'// \\ \n#include "v.h"'
        assert reach(split) == reach(commented, by_clang=False) == ["v.h: absent"]
        assert reach(commented) == reach(split, by_clang=False) == []

    def test_a_pasted_question_is_a_bypass(self, reach):
        with pytest.raises(Uncacheable, match="__has_include"):
            reach(b'#define CAT(a, b) a##b\n#if CAT(__has_, include)("opt.h")\n#endif')

    def test_an_edit_to_warps_own_is_noticed(self, tmp_path):
        (tmp_path / "vec.h").write_text("int a;")
        before = headers.digest_of_folder(str(tmp_path))
        (tmp_path / "vec.h").write_text("int ab;")
        assert headers.digest_of_folder(str(tmp_path)) != before


def test_a_link_to_a_header_with_pragma_once_has_another_key_than_a_copy(tmp_path):
    def described():
        return headers.reachable(
            b'#include "one.h"\n#include "two.h"', str(tmp_path), ["/native"], Disk(), by_clang=True
        ).lines

    (tmp_path / "one.h").write_text("#pragma once\n+ 1")
    (tmp_path / "two.h").symlink_to("one.h")
    linked = described()
    (tmp_path / "two.h").unlink()
    (tmp_path / "two.h").write_text("#pragma once\n+ 1")
    assert described() != linked


@pytest.fixture
def cpu_key():
    from kernelcache.integrations.warp import keys

    return lambda given: keys.cpu_key(given, Disk())


def test_a_cpu_module_whose_assembly_may_read_a_file_is_a_bypass(cpu_key, tmp_path):
    (tmp_path / "module.cpp").write_text(r'asm(".INC" "BIN \"data\"");')
    with pytest.raises(Uncacheable, match="assembler"):
        cpu_key({"extra_flags": "", "cpp_path": str(tmp_path / "module.cpp")})


@pytest.mark.parametrize("flags", ["-include mine.h", "@more", "-DWHEN=__TIME__", f"-fsanitize-ignorelist={__file__}"])
def test_cpu_flags_that_read_something_else_are_a_bypass(cpu_key, flags):
    with pytest.raises(Uncacheable, match="cpu_compiler_flags has"):
        cpu_key({"extra_flags": flags})
