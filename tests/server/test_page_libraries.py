"""The page, with what Triton, Inductor and nvcc really compile."""

import json

import pytest

from tests.integrations.inductor.torch_nodes import TorchNode
from tests.integrations.launcher.projects import compiler
from tests.processes import ROOT
from tests.server.pages import fits_a_phone, follow

JOB = """
import subprocess, fake_gpu, triton, triton.language as tl
from kernelcache.integrations.launcher.wiring import LAUNCHER

def layer(x):
    return x @ x

@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=[])
@triton.jit
def clear(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 0)

config.compile_threads = 1
x = torch.compile(layer)(torch.ones(1024, 1024))
fake_gpu.plug_in()
clear[(1,)](x)
os.chdir(os.path.dirname(__file__))
with open("fill.cu", "w") as source:
    source.write("__global__ void fill(int* x) { *x = VALUE; }")
for value in (1, 2):
    subprocess.check_call([*LAUNCHER, sys.argv[1], "-arch=sm_90", f"-DVALUE={value}", "-cubin", "fill.cu", "-o", "f"])
"""


@pytest.mark.slow
def test_each_librarys_entries_show_what_was_compiled(page, service, tmp_path):
    driver = ROOT / "tests/integrations/triton/fake_gpu.py"
    node = TorchNode(tmp_path / "node", JOB, driver, remote=service.url)
    node.run(compiler("nvcc"))
    of_clear = {row["role"]: row["id"] for row in json.loads(node.kernelcache("ls", "--json", "--name", "clear"))}

    def open_first(query):
        page.goto(f"/?{query}")
        follow(page, page.inner_text("#entry-list tbody a"))
        assert fits_a_phone(page)

    page.goto("/")
    assert sorted(page.locator("#origins a").all_inner_texts()) == ["cc", "inductor", "triton"]
    assert fits_a_phone(page)
    open_first(f"origin=triton&q={of_clear['kernel']}")
    assert "tl.store(" in page.inner_text(".source")
    assert "BLOCK" in page.inner_text("#parts")
    assert "clear" in page.inner_text("#resources")
    open_first("name=layer+(forward)")
    assert "aten.mm" in page.inner_text(".source")
    assert "float32[1024, 1024]" in page.inner_text("#parts")
    # Hundreds of Inductor's settings are folded away.
    assert page.inner_text("#parts").count("\n") < 60
    open_first(f"q={of_clear['tuning']}")
    assert "timings" in page.inner_text("#choice")
    open_first("origin=cc&q=VALUE%3D2")
    assert "no earlier run of this job" in page.inner_text("#why")
    assert "fill" in page.inner_text("#resources")
