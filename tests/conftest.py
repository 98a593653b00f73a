import json
import os
from contextlib import suppress

import numpy as np
import pytest
from click.testing import CliRunner

import kernelcache as kc
from kernelcache.cli.commands import doctor
from kernelcache.cli.main import main
from kernelcache.compilers import gpu
from kernelcache.integrations import checking
from kernelcache.jitting.devices import cuda
from tests.backend import Backend
from tests.processes import ROOT

# These change what the command line prints, and where.
_OTHER_VARIABLES = ("COLUMNS", "LINES", "GITHUB_STEP_SUMMARY")
pytest_plugins = ["tests.tiers"]

# `pytest -m gpu` runs without Hypothesis, too.
with suppress(ModuleNotFoundError):
    from hypothesis import HealthCheck, settings

    unhurried = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", derandomize=True, max_examples=50, **unhurried)
    # pytest --hypothesis-profile=thorough draws new examples on every run.
    settings.register_profile("thorough", derandomize=False, max_examples=1000, **unhurried)
    settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, shared_folder):
    """Tests never see the user's cache or settings. Those that only check results share their kernels."""
    for name in [name for name in os.environ if name.startswith("KERNELCACHE_") or name in _OTHER_VARIABLES]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELCACHE_DIR", str(shared_folder / "cache"))
    # A process stays in a run that it has once been in.
    monkeypatch.setattr("kernelcache.events.membership._last_runs", "")
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(autouse=True)
def _importable(request, monkeypatch):
    """The processes of a GPU test find the package in the checkout, as it need not be installed there."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """A cache folder of this test's own, which does not exist yet."""
    monkeypatch.setenv("KERNELCACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def counted():
    """Returns how far a counter has moved since the test began."""
    before = kc.stats()
    return lambda name: getattr(kc.stats(), name) - getattr(before, name)


@pytest.fixture
def cli(monkeypatch):
    """Runs a command in this process, checks its exit status, and returns its output: parsed, with --json.

    `doctor` imports every library to try its adapter, which takes seconds. Here it does so only `with_adapters`.
    """

    def invoke(*arguments, status=0, with_adapters=False, **options):
        monkeypatch.setattr(doctor, "check_adapters", checking.check_adapters if with_adapters else lambda _: {})
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments and result.stdout else result.output

    return invoke


@pytest.fixture
def simulator(monkeypatch, shared_folder):
    from tests.simulator.gpu import Simulator

    gpu.gpu.cache_clear()
    cuda.cuda_device.cache_clear()
    yield Simulator(monkeypatch, shared_folder)
    gpu.gpu.cache_clear()
    cuda.cuda_device.cache_clear()


@pytest.fixture
def cupy_on_gpu():
    try:
        gpu.current_gpu()
    except kc.DeviceError as error:
        pytest.skip(str(error).partition(";")[0])
    import cupy

    return cupy


@pytest.fixture(params=["cpu", "simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "cpu":
        return Backend(np.copy, np.asarray)
    if request.param == "simulator":
        simulator = request.getfixturevalue("simulator")
        return Backend(simulator.to_device, simulator.to_host)
    cupy = request.getfixturevalue("cupy_on_gpu")
    return Backend(lambda values: cupy.asarray(values, order="C"), cupy.asnumpy)
