"""Runs pieces of code beside triton_kernels.py, each on a fresh node."""

import json
import shutil
import subprocess
import sys
import tempfile
import textwrap
from functools import cache
from importlib.metadata import version
from pathlib import Path

from kernelcache.integrations.installing import add_hook_to
from tests.nodes import FreshNode
from tests.processes import TIMEOUT, run

HERE = Path(__file__).parent
# It has no tl.target_info, and its digest has no globals.
IS_TRITON_3_4 = version("triton").startswith("3.4.")
IMPORTS = "import json, os, sys, triton, triton.language as tl, fake_gpu\nfrom triton_kernels import *\n"


def give_tritons_hash_to(store):
    """Starts a store with the memo of `triton_key()`, whose hashing would be most of each job's time."""
    shutil.copytree(Path(_store_with_the_memo().name, "store"), store)


@cache
def _store_with_the_memo():
    scratch = tempfile.TemporaryDirectory()
    code = "kc.install()\nfrom kernelcache.integrations.triton import installation\ninstallation.triton_key()"
    run(code, env={"KERNELCACHE_DIR": Path(scratch.name, "store")})
    return scratch


class TritonNode(FreshNode):
    def __init__(self, root, with_torch=False, with_tritons_hash=True, **options):
        super().__init__(root, HERE / "triton_kernels.py", HERE / "fake_gpu.py", HERE / "liger_job.py", **options)
        self.folder = self.root / "job"
        if not with_torch:
            # Triton imports it to look for an AMD GPU, which takes longer than all else in these jobs.
            (self.folder / "torch.py").write_text("raise ImportError('this node has no torch')")
        if with_tritons_hash:
            give_tritons_hash_to(self.store[1])
        self.triton_folder = self.root / "home/.triton/cache"
        self.environment["TRITON_DEFAULT_FP_FUSION"] = "1"

    def command(self, code, imports=IMPORTS):
        """Writes a script, and returns the words that run it."""
        (self.folder / "job.py").write_text(imports + textwrap.dedent(code))
        return "--", sys.executable, self.folder / "job.py"

    def kernelcache(self, *words, status=0, **variables):
        return self._start([sys.executable, "-m", "kernelcache", *words], self.environment, status, variables)

    def job(self, code, **variables):
        """Runs code as a child of a process that has called `kc.install()`. Returns its last line, as JSON."""
        add_hook_to(environment := dict(self.environment))
        lines = self._start(self.command(code)[1:], environment, 0, variables).stdout.splitlines()
        return json.loads(lines[-1]) if lines else None

    def _start(self, words, environment, status, variables):
        finished = subprocess.run(
            list(map(str, words)),
            env=environment | {name: str(value) for name, value in variables.items()},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert finished.returncode == status, finished.stdout + finished.stderr
        return finished

    def edit(self, old, new):
        path = self.folder / "triton_kernels.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    @property
    def store(self):
        """The options that point a command of the test's own process at this node's store."""
        return "--dir", self.root / "home/.cache/kernelcache"
