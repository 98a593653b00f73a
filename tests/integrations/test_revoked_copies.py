"""A revoked build does not run from the copy that a library has kept of it in its own folder."""

import json
import os
import shutil
import struct
import sys
from pathlib import Path

import pytest

from tests.integrations.inductor.torch_nodes import ForkedNode
from tests.integrations.revoking import ids_of, missed, poison, revoke

pytestmark = pytest.mark.slow

EXTENSION = """
import ctypes
from torch.utils.cpp_extension import load_inline

def answer_of(name):
    source = f'extern "C" const char* answer() {{ return "{name} is right"; }}'
    function = ctypes.CDLL(load_inline(name, source, no_implicit_headers=True, is_python_module=False)).answer
    function.restype = ctypes.c_char_p
    return function().decode()

report(answers=list(map(answer_of, sys.argv[1:])))
"""
SCALE = """
config.cpp_cache_precompile_headers = False
def scale(x):
    return x * 12345
report(result=torch.compile(scale)(torch.ones(1, dtype=torch.int32)).item())
"""


def run(node, *arguments):
    """Returns what a job reported, and its run's report."""
    output, report = node.run_reported(*arguments)
    return json.loads(output.splitlines()[-1]), report


def test_a_torch_extension_is_compiled_and_linked_again(tmp_path):
    node = ForkedNode(tmp_path / "node", EXTENSION)
    # ninja lies there.
    node.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    node.run("one")
    poison(node, "main.cpp", "source", b"is right", b"is wrong")
    shutil.rmtree(node.root / "home/.cache/torch_extensions")
    assert run(node, "one")[0]["answers"] == ["one is wrong"]
    revoked = ids_of(node)
    node.run("other")

    node.kernelcache("revoke", *revoked, "--reason", "it is wrong")
    result, report = run(node, "one", "other")
    assert result["answers"] == ["one is right", "other is right"]
    assert (report["misses"], report["hits"]) == (1, 1)
    assert "it is wrong" in next(each["reason"] for each in report["events"] if each["outcome"] == "miss")
    assert run(node, "one", "other")[1]["events"] == []


def test_inductors_folder_does_not_keep_a_cpp_kernel(tmp_path):
    node = ForkedNode(tmp_path / "node", SCALE)
    node.run()
    poison(node, "cpp_fused*", "source", struct.pack("<i", 12345), struct.pack("<i", 54321))
    assert run(node)[0]["result"] == 54321
    revoke(node, "cpp_fused*")
    result, report = run(node)
    assert (result["result"], len(missed(report))) == (12345, 1)
    assert missed(run(node)[1]) == []


def test_the_files_of_caching_precompile_do_not_keep_a_graph(tmp_path):
    code = """
    torch._dynamo.config.caching_precompile = True
    def product(x):
        return x @ x
    torch.compile(product)(torch.ones(2, 2))
    torch._dynamo.precompile_context.PrecompileContext.save_to_dynamo_cache()
    report()
    """
    node = ForkedNode(tmp_path / "node", code)
    assert missed(run(node)[1]) == ["product (forward)"]
    assert run(node)[1]["events"] == []
    revoke(node, "product*")
    assert missed(run(node)[1]) == ["product (forward)"]
    assert run(node)[1]["events"] == []
