"""Fresh nodes that run a few lines of torch."""

import json
import textwrap
from importlib.util import find_spec
from pathlib import Path

from tests.nodes import FreshNode
from tests.processes import ROOT, require

# A node that has these beside its script can compile for CUDA.
FAKES = [ROOT / "tests/integrations" / name for name in ("inductor/fake_torch_gpu.py", "triton/fake_gpu.py")]

PRELUDE = """
import gc
# Collections take a good part of torch's import, and these jobs are short.
gc.disable()
import json, os, sys, torch
import torch._inductor.config as config
from torch._dynamo.utils import counters

def report(**results):
    caches = {name: count for group in ("inductor", "aot_autograd") for name, count in counters[group].items()}
    print(json.dumps(caches | results))
"""


class TorchNode(FreshNode):
    def __init__(self, root, code, *files, is_vectorized=False, **options):
        require(find_spec("torch"), "torch is missing; `make test-frameworks` installs it")
        script = Path(f"{root}.py")
        script.write_text(PRELUDE + textwrap.dedent(code))
        super().__init__(root, script, *files, **options)
        if not is_vectorized:
            # Probing the instruction sets would take most of a small job's time.
            self.environment["TORCHINDUCTOR_VEC_ISA_OK"] = "0"

    def report(self, *arguments, cached=True):
        """Runs the job, and returns what it reported, with torch's counters."""
        return json.loads(self.run(*arguments, cached=cached).splitlines()[-1])

    def names(self, *options):
        return sorted(row["name"] for row in json.loads(self.kernelcache("ls", "--json", *options)))

    def torch_files(self):
        """Lists the files in Inductor's folder."""
        return [path for path in self.root.glob("tmp/torchinductor_*/**/*") if path.is_file()]
