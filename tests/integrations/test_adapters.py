"""The registry and the start-up hook, with the adapter that docs/adapters.md shows."""

import importlib.metadata
import os
import re
import tomllib

import pytest

import kernelcache as kc
from kernelcache.events import counters
from kernelcache.integrations import registry
from kernelcache.settings.folder import choose_folder
from tests.cli.jobs import python
from tests.processes import ROOT, run

pytestmark = pytest.mark.interpreter

# A library that compiles, and knows nothing of kernelcache.
LIBRARY = """
import pathlib, subprocess
__version__ = "1.4"
def build(source, output, level=2):
    print("compiling")
    subprocess.run(["gcc", f"-O{level}", "-shared", "-xc", "-", "-o", output], input=source.encode(), check=True)
"""
RINGING = """
import functools, signal
def ring(*_):
    raise TimeoutError
class Bell:
    def __call__(self, *_):
        raise TimeoutError
signal.signal(signal.SIGALRM, {})
try:
    import tinycc
except TimeoutError:
    print("timed out")
"""
JOB = """
import ctypes, os, tempfile, tinycc
with tempfile.TemporaryDirectory() as scratch:
    tinycc.build("int answer(void) { return 42; }", scratch + "/k.so")
    print(ctypes.CDLL(scratch + "/k.so").answer())
"""
IN_A_WORKER = f"""
import os, subprocess, sys
environment = os.environ | {{"PYTHONPATH": os.pathsep.join(sys.path)}}
subprocess.run([sys.executable, "-c", {JOB!r}], env=environment, check=True)
"""


@pytest.fixture
def example(folder, tmp_path, monkeypatch):
    """Installs the library, and the adapter with its entry point. Gives the adapter's file."""
    page = (ROOT / "docs/adapters.md").read_text()
    (site := tmp_path / "site").mkdir()
    (site / "tinycc.py").write_text(LIBRARY)
    (site / "tinycc_kernelcache.py").write_text((ROOT / "examples/tinycc_kernelcache.py").read_text())
    (point,) = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])["project"]["entry-points"].items()
    (info := site / "tinycc_kernelcache-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tinycc-kernelcache\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{point[0]}]\n" + "".join(f"{a} = {b}\n" for a, b in point[1].items()))
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.syspath_prepend(site)
    return site / "tinycc_kernelcache.py"


def test_the_example_is_short_public_and_caches_an_unchanged_program(example, cli):
    source = example.read_text()
    assert source.count("\n") < 32
    assert set(re.findall(r"\bkc\.(\w+)", source)) <= set(kc.__all__)
    assert "kernelcache." not in source
    cold, warm = python(JOB), python(JOB)
    assert (cold.stdout, warm.stdout) == ("compiling\n42\n", "42\n")
    assert "kernelcache: 1 hit, 0 misses" in warm.stderr
    assert [row["origin"] for row in cli("ls", "--json")] == ["tinycc"]


def conformance_test(tmp_path, monkeypatch):
    """Returns the test that the guide shows."""
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/adapters.md").read_text(), re.DOTALL)[0], names := {"kc": kc})
    # The results must not say whether it was compiled.
    library = tmp_path / "site/tinycc.py"
    library.write_text(LIBRARY.replace('print("compiling")', "import time; time.sleep(0.2)"))
    return names["test_the_adapter_conforms"]


def test_the_example_conforms(example, tmp_path, monkeypatch):
    conformance_test(tmp_path, monkeypatch)()


@pytest.mark.parametrize(
    ("right", "wrong", "check"),
    [
        ('"level": str(level)', '"level": str(output)', "a fresh node: k.so was compiled again"),
        ("            key=key,", "key=key, lock=False,", "both compiled the same kernel"),
        ("            key=key,", "key=key, comparable=int,", "nothing was compared"),
        ("entry.write_to(output)", "entry.write(output)", "(?s)work round a fault.*no attribute 'write'"),
        ("entry.write_to(output)", "None", "ended with status 1"),
        ("    adapter.wrap(", "    print(", "racing ranks: the job printed"),
        ('adapter.wrap((tinycc, "build", build))', "tinycc.build = build.__get__(tinycc.build)", "an unknown version"),
    ],
)
def test_the_conformance_check_names_what_an_adapter_gets_wrong(right, wrong, check, example, tmp_path, monkeypatch):
    example.write_text(example.read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match=check):
        conformance_test(tmp_path, monkeypatch)()


def test_the_hook_reaches_a_worker_whose_path_is_rebuilt_from_sys_path(example):
    assert "kernelcache: 0 hits, 1 miss" in python(IN_A_WORKER).stderr
    assert python(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {IN_A_WORKER!r}])").stdout == "42\n"


@pytest.mark.parametrize("before", ["", "import tinycc"])
def test_install_hooks_this_process_and_its_children_once(example, before):
    code = f"{before}\nkc.install(), kc.install()\n{JOB}{IN_A_WORKER}"
    code += "print(json.dumps([hasattr(tinycc.build.__wrapped__, '__wrapped__'), 'triton' in sys.modules]))"
    assert run(code) == ([False, False], "")
    totals = counters.totals(choose_folder(os.environ["KERNELCACHE_DIR"]))
    assert (totals.compiles, totals.disk_hits) == (1, 1)


def test_an_adapter_that_raises_costs_one_warning(example, cli):
    example.write_text("def install(library):\n    raise RuntimeError('its seam has moved')")
    result = python(JOB)
    assert result.stdout == "compiling\n42\n"
    assert result.stderr.count("keeps its own cache: RuntimeError: its seam has moved") == 1
    assert "not covered: tinycc: its adapter does not work" in result.stderr
    assert "KERNELCACHE_ADAPTERS=-tinycc" in result.stderr


@pytest.mark.parametrize("handler", ["ring", "functools.partial(ring, 1)", "Bell()", "Bell().__call__"])
def test_what_the_jobs_signal_handler_raises_while_an_adapter_installs_reaches_the_job(example, handler):
    example.write_text("import signal\ndef install(library):\n    signal.raise_signal(signal.SIGALRM)")
    result = python(RINGING.format(handler))
    assert (result.returncode, result.stdout) == (0, "timed out\n")


def test_an_adapter_that_raises_after_it_has_patched_shares_nothing(example):
    python(JOB)
    wrapped = "\nwhole = install\ndef install(library):\n    whole(library)\n    raise RuntimeError('a later seam')"
    example.write_text(example.read_text() + wrapped)
    result = python(JOB)
    assert result.stdout == "compiling\n42\n"
    assert "0 hits, 0 misses, 1 bypassed" in result.stderr


def test_an_adapter_can_be_turned_off_and_a_misspelt_one_is_named(example, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_ADAPTERS", "-tinycc,-tritn")
    result = python(JOB)
    assert "there is no adapter 'tritn'" in result.stderr
    assert "0 hits, 0 misses" in result.stderr


@pytest.mark.parametrize(
    ("text", "on"),
    [
        *[("", "cupy triton"), ("all", "cupy triton"), ("none", ""), ("cupy", "cupy"), ("-jax", "cupy triton")],
        *[("\ufeff CuPy , TRITON\r\n", "cupy triton"), ("'-Triton'", "cupy"), ("all,-cupy", "triton")],
        *[("-all triton", "triton"), ("cupy,-cupy", "")],
    ],
)
def test_the_setting_as_people_type_it(monkeypatch, text, on):
    monkeypatch.setenv("KERNELCACHE_ADAPTERS", text)
    assert [name for name in ("cupy", "triton") if registry.is_on(name)] == on.split()
    assert registry.misspelt_names(registry.BUILT_IN) == []


def test_doctor_tries_each_adapter(example, cli, monkeypatch):
    example.write_text("def install(library):\n    raise RuntimeError('its seam has moved')")
    monkeypatch.setenv("KERNELCACHE_ADAPTERS", "-cupy")
    # The others' libraries are slow to import, and some need a network namespace.
    monkeypatch.setattr(
        registry, "BUILT_IN", {name: registry.BUILT_IN[name] for name in ("cupy", "cuda.core", "triton")}
    )
    found = cli("doctor", "--json", with_adapters=True)["adapters"]
    assert found["triton"] == {"version": importlib.metadata.version("triton"), "works": True, "state": "works"}
    assert found["cupy"]["state"] == "turned off by KERNELCACHE_ADAPTERS"
    assert "ProgramCache" in found["cuda.core"]["state"]
    assert found["tinycc"] == {
        "version": "1.4",
        "works": False,
        "state": "will not work: RuntimeError: its seam has moved",
    }
    (example.parent / "tinycc.py").unlink()
    importlib.invalidate_caches()
    assert re.search(r"tinycc +- +not installed", cli("doctor", with_adapters=True))
