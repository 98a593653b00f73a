"""The page, with what Triton, Inductor and nvcc really compile."""

import pytest

from tests.integrations.inductor.torch_nodes import FAKES, TorchNode
from tests.integrations.launcher.projects import compiler
from tests.server.pages import fits_a_phone, follow

JOB = """
import subprocess, fake_torch_gpu
from kernelcache.integrations.launcher.wiring import LAUNCHER

def layer(x):
    return x.cos() + 1

fake_torch_gpu.plug_in("Model A")
config.compile_threads = 1
fake_torch_gpu.compile_and_tune(layer, (1024, 1024))
os.chdir(os.path.dirname(__file__))
with open("fill.cu", "w") as source:
    source.write("__global__ void fill(int* x) { *x = VALUE; }")
for value in (1, 2):
    subprocess.check_call([*LAUNCHER, sys.argv[1], "-arch=sm_90", f"-DVALUE={value}", "-cubin", "fill.cu", "-o", "f"])
"""


@pytest.mark.slow
def test_each_librarys_entries_show_what_was_compiled(page, service, tmp_path):
    TorchNode(tmp_path / "node", JOB, *FAKES, remote=service.url).run(compiler("nvcc"))

    def open_first(query):
        page.goto(f"/?{query}")
        follow(page, page.inner_text("#entry-list tbody a"))
        assert fits_a_phone(page)

    page.goto("/")
    assert sorted(page.locator("#origins a").all_inner_texts()) == ["cc", "inductor", "triton"]
    assert fits_a_phone(page)
    open_first("origin=triton")
    assert "tl.store(" in page.inner_text(".source")
    assert "XBLOCK" in page.inner_text("#parts")
    assert "triton_poi_fused" in page.inner_text("#resources")
    open_first("name=layer+(forward)")
    assert "aten.cos" in page.inner_text(".source")
    assert "float32[1024, 1024]" in page.inner_text("#parts")
    # Hundreds of Inductor's settings are folded away.
    assert page.inner_text("#parts").count("\n") < 60
    open_first("q=best+launch")
    assert "num_warps" in page.inner_text("#choice")
    open_first("origin=cc&q=VALUE%3D2")
    assert "-DVALUE=1 -> -DVALUE=2" in page.inner_text("#why")
    assert "fill" in page.inner_text("#resources")
