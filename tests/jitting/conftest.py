"""These tests spend nearly all their time in compilers, so they share kernels, and optimize only where it matters."""

import os

import pytest

from kernelcache.compilers.nvrtc import toolchain


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for all the workers of a run."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "jitting"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def _cc_that_does_not_optimize(tmp_path_factory):
    script = tmp_path_factory.mktemp("cc") / "cc"
    script.write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    script.chmod(0o755)
    return script


@pytest.fixture
def unoptimized(_cc_that_does_not_optimize, monkeypatch):
    """For tests of tracing, planning and calling. Tests of the generated C leave the compiler's options alone."""
    # The flag gives these kernels keys of their own.
    monkeypatch.setenv("CC", f"{_cc_that_does_not_optimize} -O0")


class _HastyNvrtc(toolchain.Nvrtc):
    def run(self, given):
        return super().run(given._replace(options=("--Ofast-compile=max", *given.options)))


@pytest.fixture
def simulator(simulator, monkeypatch):
    """The simulator runs a kernel's source and never its cubin, so NVRTC need not optimize that."""
    identity, path = toolchain.find(None)
    monkeypatch.setattr(toolchain, "find", lambda folder: _HastyNvrtc(f"{identity}, unoptimized", path))
    return simulator
