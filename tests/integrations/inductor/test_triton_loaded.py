"""Kernels that a job loads with a graph are used as they come, whatever Triton's folder held before."""

import json

import pytest

from tests.integrations.inductor.torch_nodes import FAKES, LAYER, ForkedNode

pytestmark = pytest.mark.slow

JOB = f"""
import hashlib, pathlib, fake_torch_gpu
{LAYER}
fake_torch_gpu.plug_in("Model A")
config.compile_threads = 1
# Each kernel then goes through triton.compile after a graph's hit too.
config.use_static_triton_launcher = False
saved = pathlib.Path(sys.argv[1])
if saved.exists():
    torch.compiler.load_cache_artifacts(saved.read_bytes())
fake_torch_gpu.compile_and_tune(layer, (64, 64), (64, 64))
if not saved.exists():
    saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
cubins = pathlib.Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")
report(cubins=sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in cubins))
"""


def test_what_mega_cache_brings_is_not_compiled_again_and_replaces_what_the_folder_had(tmp_path):
    saved = tmp_path / "saved"
    cubins = ForkedNode(tmp_path / "first", JOB, *FAKES).report(saved, cached=False)["cubins"]
    node = ForkedNode(tmp_path / "second", JOB, *FAKES, strict=True)
    for _ in range(2):
        output, report = node.run_reported(saved)
        assert json.loads(output.splitlines()[-1])["cubins"] == cubins != []
        assert [each for each in report["events"] if each["origin"] == "triton" and each["role"] == "kernel"] == []
        for path in node.root.glob("tmp/**/*.cubin"):
            path.write_bytes(b"another job's build")
