"""Runs pieces of code beside triton_kernels.py, each on a fresh node."""

import json
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

from tests.nodes import FreshNode
from tests.processes import TIMEOUT

HERE = Path(__file__).parent
# It has no tl.target_info, and its digest has no globals.
IS_TRITON_3_4 = version("triton").startswith("3.4.")
IMPORTS = "import json, os, sys, triton, triton.language as tl, fake_gpu\nfrom triton_kernels import *\n"


class TritonNode(FreshNode):
    def __init__(self, root, with_torch=False, **options):
        super().__init__(root, HERE / "triton_kernels.py", HERE / "fake_gpu.py", HERE / "liger_job.py", **options)
        self.folder = self.root / "job"
        if not with_torch:
            # Triton imports it to look for an AMD GPU, which takes longer than all else in these jobs.
            (self.folder / "torch.py").write_text("raise ImportError('this node has no torch')")
        self.triton_folder = self.root / "home/.triton/cache"
        self.environment["TRITON_DEFAULT_FP_FUSION"] = "1"

    def command(self, code, imports=IMPORTS):
        """Writes a script, and returns the words that run it."""
        (self.folder / "job.py").write_text(imports + textwrap.dedent(code))
        return "--", sys.executable, self.folder / "job.py"

    def kernelcache(self, *words, status=0, **variables):
        finished = subprocess.run(
            [sys.executable, "-m", "kernelcache", *map(str, words)],
            env=self.environment | {name: str(value) for name, value in variables.items()},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert finished.returncode == status, finished.stdout + finished.stderr
        return finished

    def job(self, code, **variables):
        """Runs code under `kernelcache run`, and returns the last line that it prints, as JSON."""
        lines = self.kernelcache("run", *self.command(code), **variables).stdout.splitlines()
        return json.loads(lines[-1]) if lines else None

    def edit(self, old, new):
        path = self.folder / "triton_kernels.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    @property
    def store(self):
        """The options that point a command of the test's own process at this node's store."""
        return "--dir", self.root / "home/.cache/kernelcache"
