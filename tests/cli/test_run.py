import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.jobs import NOTHING, RUN, python, under_run
from tests.processes import ROOT

pytestmark = pytest.mark.interpreter

CUPY_JOB = """
import multiprocessing

def work(number):
    import cupy_modules
    cupy_modules.replace_the_gpu()
    cupy_modules.compile_source(f"__global__ void k{number}() {{}}")

if __name__ == "__main__":
    for number, method in enumerate(("spawn", "fork")):
        worker = multiprocessing.get_context(method).Process(target=work, args=(number,))
        worker.start(), worker.join()
        assert worker.exitcode == 0
    work(2)
"""
GPU_JOB = """
import cupy
x = cupy.arange(1000, dtype="float32")
squared = cupy.ElementwiseKernel("T a", "T b", "b = a * a", "squared")(x)
fused = cupy.fuse(lambda a: a * 2 + 1)(x)
cupy.RawKernel('extern "C" __global__ void first(float* p) { *p = 5; }', "first")((1,), (1,), (x,))
module = cupy.RawModule(code="template <int N> __global__ void add(float* p) { *p += N; }", name_expressions=["add<2>"])
module.get_function("add<2>")((1,), (1,), (x,))
print(float(cupy.tanh(x).max()), float(squared[3]), float(fused[3]), float(x[0]), float(x.reshape(10, -1).sum(1)[1]))
"""


def test_an_unchanged_cupy_program_and_its_children_are_cached(folder, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(CUPY_JOB)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools"))
    cold, warm = (under_run("sh", "-c", f"{sys.executable} {tmp_path}/job.py") for _ in range(2))
    assert (cold.returncode, cold.stdout) == (0, "")
    assert cold.stderr.splitlines()[-1] == "kernelcache: 0 hits, 3 misses, 0.0 ms saved"
    assert warm.stderr.splitlines()[-1].startswith("kernelcache: 3 hits, 0 misses, ")
    assert " 0.0 ms saved" not in warm.stderr


def test_an_unchanged_triton_program_is_cached_unless_it_has_its_own_manager(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    job = sys.executable, ROOT / "tests/integrations/triton/triton_job.py"
    cold = under_run(*job)
    shutil.rmtree(tmp_path / ".triton")
    warm = under_run(*job)
    assert "0 hits, 1 miss," in cold.stderr
    assert "1 hit, 0 misses," in warm.stderr
    assert json.loads(warm.stdout)["hit"]
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "triton.runtime.cache:FileCacheManager")
    assert "0 hits, 0 misses" in under_run(*job).stderr


def test_nothing_is_imported_and_an_existing_sitecustomize_still_runs(folder, tmp_path, monkeypatch):
    code = "import sys, sitecustomize as s; print(getattr(s, 'MARK', None), sys.path[-4:], "
    code += "{'cupy', 'triton', 'numpy', 'kernelcache'} & set(sys.modules))"
    assert python(code).stdout.startswith("None ")
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    plain = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert python(code).stdout == under_run(*RUN, sys.executable, "-c", code).stdout == plain
    assert plain.startswith("mine ")
    assert plain.endswith("set()\n")
    own = "import sys, kernelcache.cli.main; print({'cupy', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", own], text=True) == "set()\n"


def test_a_python_without_kernelcache_goes_on_with_a_warning(folder, tmp_path):
    (tmp_path / "cupy.py").write_text("WORKS = True")
    result = python("import sys; sys.modules['kernelcache'] = None; import cupy; print(cupy.WORKS)", cwd=tmp_path)
    assert result.stdout == "True\n"
    assert "cupy keeps its own cache" in result.stderr


def test_the_exit_status_streams_and_arguments_pass_through(folder):
    result = under_run("sh", "-c", 'cat; echo "$1" >&2; exit 7', "sh", "--json $HOME", input="in")
    assert (result.returncode, result.stdout, result.stderr.splitlines()[0]) == (7, "in", "--json $HOME")
    assert python("import os; os.kill(os.getpid(), 9)").returncode == -9
    assert [under_run(name).returncode for name in ("no-such-command", __file__)] == [127, 126]


@pytest.mark.parametrize("what", ["/*", ""])
def test_a_command_may_empty_or_remove_tmpdir(folder, tmp_path, monkeypatch, what):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    result = under_run("sh", "-c", f'rm -rf "{scratch}"{what}')
    assert (result.returncode, result.stderr) == (0, NOTHING)


def test_a_miss_is_counted_though_tmpdir_has_a_colon(folder, tmp_path, monkeypatch):
    (scratch := tmp_path / "12:30").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    assert "1 miss" in python("import kernelcache as kc; kc.Cache().claim(kc.Key({'a': 'b'})).publish(b'c')").stderr


@pytest.mark.parametrize(("options", "status", "expected"), [([], 7, 7), ([], 0, 0), (["--require-warm"], 0, 1)])
def test_a_job_keeps_its_status_if_the_report_cannot_be_imported(folder, tmp_path, options, status, expected):
    # As when the job is an installer, which replaces kernelcache in its first milliseconds.
    code = "import sys, kernelcache.__main__ as m; sys.modules['kernelcache.workflows.run.tracking'] = None; m.main()"
    words = [sys.executable, "-c", code, "run", *options, "--", "sh", "-c", f"exit {status}"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert (result.returncode, "no report" in result.stderr, "Traceback" in result.stderr) == (expected, True, False)


def test_a_run_ends_well_though_kernelcache_is_removed_during_its_job(folder, tmp_path):
    shutil.copytree(ROOT / "kernelcache", tmp_path / "site/kernelcache", ignore=shutil.ignore_patterns("jitting"))
    script = 'until ls "$0"/*/runs/*.jsonl >/dev/null 2>&1; do sleep 0.05; done; rm -r kernelcache; exit 7'
    result = under_run("sh", "-c", script, str(folder), cwd=tmp_path / "site")
    assert (result.returncode, result.stderr) == (7, NOTHING)


def test_a_relative_folder_holds_for_a_child_that_changes_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_DIR", "kernels")
    assert python("import os; print(os.environ['KERNELCACHE_DIR'])", cwd=tmp_path).stdout == f"{tmp_path}/kernels\n"


@pytest.mark.gpu
def test_an_unchanged_cupy_program_runs_on_a_gpu(cupy_on_gpu, folder, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cupy"))
    cold, warm = python(GPU_JOB), python(GPU_JOB)
    assert cold.stdout == warm.stdout == "1.0 9.0 7.0 7.0 14950.0\n", cold.stderr
    assert "kernelcache: 0 hits" in cold.stderr
    assert ", 0 misses" in warm.stderr
    assert {"squared", "first", "add"} <= {row["name"].partition("__")[0] for row in cli("ls", "--json")}
    assert not list(Path(tmp_path / "cupy").glob("*.cubin")) or "bypassed" in cold.stderr


def test_what_was_bypassed_is_named_before_the_last_line(folder):
    code = """import kernelcache as kc
cache = kc.Cache()
for number in [*range(8), *range(8)]:
    cache.bypass("it reads\\nthe clock", name=f"k{number}", origin="mylib")
for number in range(12):
    cache.bypass(f"reason {number}")"""
    first, second, *_, others, last = lines = python(code).stderr.partition("not wall time.\n")[2].splitlines()
    assert first == "kernelcache: not cached: k0, k1, k2, k3, k4 and 3 more (mylib): it reads the clock"
    assert second == "kernelcache: not cached: a kernel: reason 0"
    assert "3 more reasons" in others
    assert last.startswith("kernelcache: 0 hits, 0 misses, 28 bypassed")
    assert len(lines) == 12


@pytest.mark.parametrize("options", [[], ["--job", "named"]])
def test_a_job_does_not_wait_for_imports_that_it_does_not_need(folder, options):
    command = [RUN[0], "-X", "importtime", *RUN[1:-1], *options, "--", "true"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in printed.stderr.splitlines()}
    assert "kernelcache.workflows.run.run_job" in imported
    assert imported & {"click", "numpy", "sqlite3", "rich", "importlib.metadata", "kernelcache.cache"} == set()
    assert imported & {"shutil", "tempfile", "logging"} == set()


def test_a_bad_or_misspelt_variable_is_named_with_no_option_too(folder, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_STRCT", "1")
    assert under_run("true").stderr.count("did you mean KERNELCACHE_STRICT?") == 1
    monkeypatch.setenv("KERNELCACHE_STRICT", "perhaps")
    refused = under_run("echo", "ran")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "KERNELCACHE_STRICT: 'perhaps'" in refused.stderr
