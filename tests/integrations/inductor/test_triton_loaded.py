"""Kernels that a job loads with a graph are used as they come, whatever Triton's folder held before."""

import pytest

from tests.integrations.inductor.torch_nodes import LAYER
from tests.integrations.stand_in.cuda_nodes import CardNode, results_in

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

JOB = f"""
import hashlib, pathlib
{LAYER}
# Each kernel then goes through triton.compile after a graph's hit too.
config.use_static_triton_launcher = False
saved = pathlib.Path(sys.argv[1])
if saved.exists():
    torch.compiler.load_cache_artifacts(saved.read_bytes())
torch.compile(layer)(*torch.ones(2, 64, 64, device="cuda"))
if not saved.exists():
    saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
cubins = pathlib.Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")
report(cubins=sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in cubins))
"""


def test_what_mega_cache_brings_is_not_compiled_again_and_replaces_what_the_folder_had(tmp_path):
    saved = tmp_path / "saved"
    cubins = CardNode(tmp_path / "first", JOB).report(saved)["cubins"]
    node = CardNode(tmp_path / "second", JOB, strict=True)
    for _ in range(2):
        output, report = node.run_reported(saved)
        assert results_in(output)[0]["cubins"] == cubins != []
        assert [each for each in report["events"] if each["name"].startswith("triton_")] == []
        for path in node.root.glob("tmp/**/*.cubin"):
            path.write_bytes(b"another job's build")
