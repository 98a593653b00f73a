"""Fresh nodes: each has its own empty HOME, TMPDIR, store and library folders, and its script at another path."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.processes import TIMEOUT

_FOLDER_VARIABLES = (
    "XDG_CACHE_HOME",
    "KERNELCACHE_DIR",
    "TRITON_HOME",
    "TRITON_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
    "WARP_CACHE_PATH",
)


def script(folder, text):
    """Writes a job to a file, for nodes to copy."""
    (path := folder / "job.py").write_text(text)
    return path


class FreshNode:
    timeout = TIMEOUT

    def __init__(self, root, *files, remote=None, strict=False):
        """The first of `files` is the script, and the others lie beside it."""
        self.root, self.python = Path(root), sys.executable
        for name in ("home", "tmp", "job"):
            (self.root / name).mkdir(parents=True)
        self.script, *_ = [shutil.copy(file, self.root / "job") for file in files]
        self.environment = {name: value for name, value in os.environ.items() if name not in _FOLDER_VARIABLES}
        self.environment |= {"HOME": str(self.root / "home"), "TMPDIR": str(self.root / "tmp")}
        # A busy test machine must not pass for a slow remote.
        self.environment |= {"KERNELCACHE_REMOTE": str(remote or ""), "KERNELCACHE_REMOTE_TIMEOUT": "30"}
        self.environment["KERNELCACHE_STRICT"] = str(strict)
        # Left to choose, JAX may ask a cloud's metadata service whether there is a TPU.
        self.environment["JAX_PLATFORMS"] = "cpu"

    def move_the_environment(self):
        """Reaches the virtual environment by another path."""
        (self.root / "environment").symlink_to(sys.prefix)
        self.python = str(self.root / "environment/bin/python")

    def log_builds(self):
        """Puts a g++ on PATH that notes each command with an output file. Returns the path of those notes."""
        log, wrapper = self.root / "builds", self.root / "bin/g++"
        log.touch()
        wrapper.parent.mkdir()
        wrapper.write_text(
            f"""#!/bin/sh\ncase "$*" in *" -o "*) echo "$*" >> '{log}';; esac\nexec {shutil.which("g++")} "$@"\n"""
        )
        wrapper.chmod(0o755)
        self.environment["PATH"] = f"{wrapper.parent}:{self.environment['PATH']}"
        return log

    def run(self, *arguments, cached=True):
        """Runs the script, under `kernelcache run` if it is `cached`, and returns its output."""
        launcher = ["-m", "kernelcache", "run", "--", self.python] if cached else []
        return self._python(*launcher, self.script, *arguments)

    def run_reported(self, *arguments):
        """Runs the script under `kernelcache run`, and returns its output and the run's report."""
        report = self.root / "report.json"
        output = self.kernelcache("run", "--report", report, "--", self.python, self.script, *arguments)
        return output, json.loads(report.read_text())

    def stats(self):
        return json.loads(self._python("-m", "kernelcache", "stats", "--json"))

    def kernelcache(self, *words):
        """Runs a command of kernelcache, and returns its output."""
        return self._python("-m", "kernelcache", *words)

    def _python(self, *words):
        options = {"env": self.environment, "capture_output": True, "text": True, "timeout": self.timeout}
        finished = subprocess.run([self.python, *map(str, words)], **options)
        self.stderr = finished.stderr
        assert finished.returncode == 0, finished.stderr
        return finished.stdout
