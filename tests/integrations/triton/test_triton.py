import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernelcache as kc
from tests.cli.jobs import NOTHING, under_run
from tests.integrations.triton.triton_nodes import give_tritons_hash_to
from tests.processes import finish, require_privilege, run, start

pytestmark = pytest.mark.interpreter

JOB = Path(__file__).with_name("triton_job.py")
RUN_JOB = f"import runpy; runpy.run_path({str(JOB)!r}, run_name='__main__')\n"
# Without it, TRITON_CACHE_MANAGER imports the adapter from inside the first lookup.
INSTALL = "kc.install()\n"
LAUNCHER = '''
from triton.runtime.build import compile_module_from_src
source = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", "It loaded."};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }"""
launcher = compile_module_from_src(source, "launcher")
'''
CHANGED_SEAM = """
from triton.runtime.cache import FileCacheManager as F
F.get_group = lambda self, filename, novel=None, real=F.get_group: real(self, filename)
"""
BROKEN = f"""
import runpy, triton
from triton.backends.compiler import GPUTarget
double = runpy.run_path({str(JOB)!r})["double"]
try:
    source = triton.compiler.ASTSource(double, {{"pointer": "*fp32", "BLOCK": "constexpr"}}, {{"BLOCK": 3}})
    triton.compile(source, target=GPUTarget("cuda", 90, 32))
except Exception as error:
    kept = error
"""


@pytest.fixture(autouse=True)
def own_folder(folder, tmp_path, monkeypatch):
    """Triton's own cache folder."""
    give_tritons_hash_to(folder)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "kernelcache.integrations.triton:TritonCacheManager")
    return tmp_path / "triton"


def names(cli, *options):
    return sorted(row["name"] for row in cli("ls", *options, "--json"))


@pytest.mark.slow
def test_the_adapter_conforms(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_MANAGER")
    job = tmp_path / "job.py"
    job.write_text(f"""{LAUNCHER}
from triton_job import *
source = ASTSource(double, {{"pointer": "*fp32", "BLOCK": "constexpr"}}, {{"BLOCK": 128}})
kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
print(launcher.__doc__, [line for line in kernel.asm["ptx"].splitlines() if ".f32" in line])
""")
    kc.check_adapter("triton", job, files=[JOB], unknown_version=CHANGED_SEAM)


def test_with_the_manager_alone_the_first_kernel_is_one_entry_that_hits_after_a_move(
    folder, tmp_path, monkeypatch, cli
):
    def on_a_fresh_node(name):
        return run(RUN_JOB, env={"TRITON_CACHE_DIR": tmp_path / name})

    cold, _ = on_a_fresh_node("a")
    moved = shutil.move(folder, tmp_path / "moved")
    monkeypatch.setenv("KERNELCACHE_DIR", str(moved))
    assert not cold["hit"]
    assert on_a_fresh_node("b") == (cold | {"hit": True}, "")
    (row,) = cli("ls", "--target", "sm_90", "--origin", "triton", "--json")
    shown = cli("show", row["id"])
    assert row["name"] == "double"
    assert all(part in shown for part in ("triton, version 1", "double.ptx", "registers"))
    assert cli("stats", "--json").items() >= {"compiles": 1, "misses": 1, "disk_hits": 1}.items()


def test_with_and_without_the_adapter_triton_leaves_the_same_files_and_raises_the_same(own_folder, cli):
    def job(adapters):
        shutil.rmtree(own_folder, ignore_errors=True)
        report = "print(json.dumps([launcher.__file__, launcher.__doc__, type(kept).__name__, str(kept)]))"
        said = run(INSTALL + RUN_JOB + LAUNCHER + BROKEN + report, env={"KERNELCACHE_ADAPTERS": adapters})
        files = {path: (path.stat().st_mode, _content(path)) for path in own_folder.rglob("*")}
        return said, files

    without = job("-triton")
    assert cli("ls", "--json") == []
    assert job("triton") == without
    assert job("triton") == without
    assert cli("stats", "--json").items() >= {"compiles": 2, "disk_hits": 2, "errors": 0}.items()
    assert without[0][0][2] == "CompilationError"


def _content(path):
    """A launcher holds the name of a temporary folder, so no two builds are alike."""
    if path.suffix == ".json":
        return json.loads(path.read_text())
    return path.is_file() and path.suffix != ".so" and path.read_bytes()


def test_what_tritons_own_folder_holds_is_built_again_once_and_shared(own_folder, cli, tmp_path):
    right, _ = run(LAUNCHER + RUN_JOB, env={"TRITON_CACHE_MANAGER": None})
    next(own_folder.glob("*/*.cubin")).write_bytes(b"another build")
    variables = {"KERNELCACHE_REMOTE": tmp_path / "remote"}
    assert [run(LAUNCHER + RUN_JOB, env=variables)[0] for _ in range(2)] == [right, right | {"hit": True}]
    assert cli("stats", "--json").items() >= {"compiles": 2, "bypassed": 0}.items()
    assert names(cli, "--remote", tmp_path / "remote") == ["double", "launcher"]


def test_a_node_with_no_c_compiler_keeps_the_library_in_tritons_folder(cli):
    code = LAUNCHER + "print(json.dumps(launcher.__doc__))"
    run(code, env={"TRITON_CACHE_MANAGER": None})
    assert run(code, env={"CC": "absent"})[0] == "It loaded."
    assert (names(cli), cli("stats", "--json")["bypassed"]) == ([], 1)


@pytest.mark.parametrize("setup", ["", INSTALL])
def test_a_back_ends_library_is_shared_though_it_has_headers(setup, own_folder):
    code = LAUNCHER.replace("PyInit_launcher", "PyInit_hip_utils")
    code = code.replace("<Python.h>", "<Python.h>\n#include <hip/hip_version.h>")
    code = code.replace('source, "launcher"', 'source, "hip_utils", include_dirs=driver.include_dirs')
    code = code.replace("compile_module_from_src(", "as_the_driver(compile_module_from_src, ")
    caller = "as_the_driver = eval('lambda build, *rest, **more: build(*rest, **more)', vars(driver))"
    code = f"{setup}from triton.backends.amd import driver; {caller}{code}print(kc.stats().disk_hits)"
    assert run(code)[0] == 0
    shutil.rmtree(own_folder)
    assert run(code)[0] == 1


def test_a_library_with_a_header_of_its_own_sees_each_edit(tmp_path, cli):
    code = LAUNCHER.replace("<Python.h>", '<Python.h>\n#include "text.h"').replace('"It loaded."', "TEXT")
    # It has the name and the folders of a back end's.
    flags = f'include_dirs=driver.include_dirs, ccflags=["-I{tmp_path}"]'
    code = code.replace('source, "launcher"', f'source, "hip_utils", {flags}').replace(
        "Init_launcher", "Init_hip_utils"
    )
    code = f"from triton.backends.amd import driver{code}"
    for text in ("one", "two"):
        (tmp_path / "text.h").write_text(f'#define TEXT "{text}"')
        assert run(code + "print(json.dumps(launcher.__doc__))")[0] == text
    assert (names(cli), cli("stats", "--json")["bypassed"]) == ([], 2)


def test_a_damaged_file_in_tritons_own_folder_is_written_again(own_folder):
    cold, _ = run(INSTALL + RUN_JOB)
    next(own_folder.glob("*/*.cubin")).write_bytes(b"cut short")
    assert run(INSTALL + RUN_JOB) == (cold | {"hit": True}, "")


def test_a_job_whose_triton_folder_cannot_be_made_still_runs(own_folder, folder, cli):
    own_folder.touch()
    result, warning = run(INSTALL + RUN_JOB)
    assert "cubin" in result["stages"]
    assert "set TRITON_CACHE_DIR" in warning
    cli("clear", "--yes")
    assert not list(folder.rglob("*.cubin"))


@pytest.mark.parametrize(
    "code",
    [
        INSTALL + BROKEN,
        BROKEN,
        "from triton import compile\n" + INSTALL + BROKEN.replace("triton.compile(", "compile("),
    ],
    ids=["installed", "first under the manager", "by a name from before install"],
)
def test_a_failed_compile_whose_error_is_kept_holds_nobody_up(code, cli):
    first = start(code + "print(flush=True), sys.stdin.readline()")
    first.stdout.readline()
    # A wait would end in a warning.
    second = run(INSTALL + BROKEN + "print(json.dumps(type(kept).__name__))", env={"KERNELCACHE_MAX_WAIT": 1})
    assert second == ("CompilationError", "")
    assert first.poll() is None
    finish(first)
    assert cli("stats", "--json").items() >= {"misses": 2, "compiles": 0}.items()


def test_a_launcher_loads_where_tmpdir_is_noexec(tmp_path, own_folder, cli):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require_privilege(
        shutil.which("unshare") and not subprocess.run([*unshare, "true"]).returncode, "no mount namespaces"
    )
    (tmp_path / "tmp").mkdir()
    mount = "import subprocess; subprocess.run('mount -t tmpfs -o noexec none $TMPDIR', shell=True, check=True)"
    for hits in (0, 1):
        shutil.rmtree(own_folder, ignore_errors=True)
        code = mount + LAUNCHER + "print(json.dumps([launcher.__doc__, kc.stats().disk_hits]))"
        assert run(code, env={"TMPDIR": tmp_path / "tmp"}, wrapper=unshare)[0] == ["It loaded.", hits]


def test_a_launcher_that_is_not_cached_is_built_in_strict_mode_and_named(cli):
    result, warning = run(LAUNCHER + "print(json.dumps(launcher.__doc__))", env={"KERNELCACHE_STRICT": 1})
    assert result == "It loaded."
    assert "Triton's library launcher is not cached" in warning
    assert names(cli) == ["launcher"]


def test_another_programs_files_keep_tritons_folder_and_are_not_shared(cli):
    code = """
    from triton.runtime.cache import get_cache_manager
    manager = get_cache_manager("ab")
    print(open(manager.get_file("notes") or manager.put(sys.argv[1], "notes")).read())
    """
    before = names(cli, "--all")
    assert [run(code, text, env={"KERNELCACHE_STRICT": 1})[0] for text in (1, 2)] == [1, 1]
    assert names(cli, "--all") == before


def test_after_a_fault_nothing_is_served_or_shared(cli):
    run(INSTALL + RUN_JOB)
    fault = """
from kernelcache.integrations.triton import entries
real, entries.key_of = entries.key_of, None
"""
    other = BROKEN.replace('{"BLOCK": 3}', '{"BLOCK": 4}')
    result, warning = run(f"{INSTALL}{fault}{other}entries.key_of = real\n{other}{RUN_JOB}")
    assert not result["hit"]
    assert warning.count("\n") == 1
    assert "KERNELCACHE_ADAPTERS=-triton" in warning
    assert names(cli) == ["double"]
    assert cli("stats", "--json").items() >= {"bypassed": 3, "disk_hits": 0}.items()


@pytest.mark.parametrize("switch", ["TRITON_ALWAYS_COMPILE", "TRITON_KERNEL_OVERRIDE"])
def test_tritons_switches_give_a_real_compile_in_its_own_folder_that_is_not_shared(switch, own_folder, cli):
    assert not run(INSTALL + RUN_JOB, env={switch: 1, "KERNELCACHE_STRICT": 1})[0]["hit"]
    assert list(own_folder.glob("*/double.cubin"))
    assert (names(cli), cli("stats", "--json")["bypassed"]) == ([], 1)


def test_dumps_still_go_where_people_look_for_them(tmp_path, cli):
    run("from triton.runtime.cache import get_dump_manager; get_dump_manager('ab').put('text', 'k.ttir')")
    assert [path.read_text() for path in tmp_path.glob("home/.triton/dump/*/k.ttir")] == ["text"]
    assert not cli("ls")


def test_a_job_that_uses_torchs_precompile_gets_tritons_own_manager():
    code = "import sys, triton; sys.modules['torch.compiler._triton_runtime_cache'] = type(sys)('as in torch 2.16')\n"
    result, warning = run(f"{code}{INSTALL}print(json.dumps(triton.knobs.cache.manager_class.__name__))")
    assert (result, "precompile" in warning) == ("FileCacheManager", True)


def test_if_the_seam_has_changed_triton_goes_on_with_one_warning():
    result, warnings = run(CHANGED_SEAM + LAUNCHER + "print(json.dumps(launcher.__doc__))")
    assert result == "It loaded."
    assert warnings.count("\n") == 1
    assert "is not recognised" in warnings


@pytest.mark.parametrize("is_named", [False, True])
def test_the_manager_can_be_imported_before_triton_under_run(monkeypatch, is_named):
    if not is_named:
        monkeypatch.delenv("TRITON_CACHE_MANAGER")
    code = "from kernelcache.integrations.triton import *; import triton; print(triton.knobs.cache.manager_class)"
    result = under_run(sys.executable, "-c", code)
    assert "TritonCacheManager" in result.stdout
    assert result.stderr == NOTHING


@pytest.mark.gpu
def test_a_launched_kernel_starts_warm_on_a_gpu(cupy_on_gpu, tmp_path):
    pytest.importorskip("torch")
    code = f"""
    import runpy, torch
    values = torch.ones(128, device="cuda")
    runpy.run_path({str(JOB)!r})["double"][(1,)](values, 128)
    print(json.dumps(values.sum().item()))
    """
    assert run(code)[0] == 256
    assert run(code, env={"TRITON_CACHE_DIR": tmp_path / "fresh", "KERNELCACHE_STRICT": 1}) == (256, "")
