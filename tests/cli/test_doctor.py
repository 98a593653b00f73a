"""`doctor` as a process of its own, with every library that is installed."""

import json
import subprocess
import sys

import pytest

from tests.nodes import FreshNode
from tests.processes import only_loopback, run


def test_doctor_reports_a_library_that_does_not_import(folder, tmp_path):
    (tmp_path / "cupy.py").write_text("raise TypeError('it was built for another CUDA')")
    report, _ = run(
        "import subprocess; print(json.dumps(json.loads(subprocess.check_output(sys.argv[1:]))))",
        *(sys.executable, "-m", "kernelcache", "doctor", "--json"),
        env={"PYTHONPATH": tmp_path},
    )
    assert report["adapters"]["cupy"]["state"] == "will not work: TypeError: it was built for another CUDA"
    assert "another CUDA" not in report["machine"]["gpu"]


@pytest.mark.slow
@pytest.mark.cuda_torch
def test_doctor_tries_the_kernel_languages_and_servers(tmp_path):
    node = FreshNode(tmp_path, __file__)
    command = [*only_loopback(), node.python, "-m", "kernelcache", "doctor", "--json"]
    found = json.loads(subprocess.check_output(command, env=node.environment, timeout=node.timeout))["adapters"]
    for name in ("cute", "tilelang", "helion", "flashinfer", "vllm", "cc"):
        assert found[name]["state"] == "works", name
        assert "unknown" not in found[name]["version"]
    assert all(name in found["cc"]["version"] for name in ("tvm_ffi", "sglang"))
