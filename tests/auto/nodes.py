"""A node on which KERNELCACHE_AUTO is set, and what its jobs leave behind."""

import os
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import choose_folder
from tests.processes import TIMEOUT, wait_until

# `use(name)` goes through the cache, and needs no compiler.
PRELUDE = """
import os, signal, subprocess, sys, time

def use(name):
    import kernelcache as kc
    kc.Cache().get_or_compile(kc.Key({"source": name}, "sm_90", "nvrtc 13.0"), name.encode)

def child(name):
    return [sys.executable, "-c", f"from using import use; use({name!r})"]

def hold():
    print(flush=True)
    sys.stdin.readline()
"""
_SCHEDULERS = ("SLURM_", "TORCHELASTIC_", "RAY_", "KUBERNETES_", "_KERNELCACHE_")


class AutoNode:
    def __init__(self, root, **variables):
        self.root, self.python = Path(root), sys.executable
        self.tmp, self.store = self.root / "tmp", self.root / "store"
        self.tmp.mkdir(parents=True)
        (self.root / "using.py").write_text(PRELUDE)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(_SCHEDULERS)}
        self.environment |= {"KERNELCACHE_AUTO": "1", "KERNELCACHE_DIR": str(self.store), "TMPDIR": str(self.tmp)}
        # A busy test machine must not pass for a slow remote.
        self.environment |= {"KERNELCACHE_REMOTE_TIMEOUT": "30", **variables}

    def script(self, code, name="train.py"):
        (self.root / name).write_text(PRELUDE + textwrap.dedent(code))
        return name

    def start(self, *words, wrapper=(), **variables):
        """Starts Python in a session of its own."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"env": self.environment | variables, "cwd": self.root, "text": True, "start_new_session": True}
        return subprocess.Popen([*wrapper, self.python, *map(str, words)], **pipes, **options)

    def run(self, *words, status=0, **options):
        """Returns Python's output, and its stderr."""
        return finish(self.start(*words, **options), status)

    def job(self, code, *words, **options):
        return self.run(self.script(code), *words, **options)

    def runs(self):
        return sorted(RunLog(choose_folder(str(self.store))).summaries(), key=lambda run: run.started)

    def watchers(self):
        """Lists the ids of this node's watchers, which have its TMPDIR."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_watcher = b"commands.watching" in (process / "cmdline").read_bytes()
                if is_watcher and f"TMPDIR={self.tmp}\0".encode() in (process / "environ").read_bytes():
                    found.append(int(process.name))
        return found

    def ended_runs(self):
        wait_until(lambda: not self.watchers())
        return self.runs()


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def summaries_in(errors):
    """Lists the last line of each summary, as far as its counts."""
    lines = [line.removeprefix("kernelcache: ") for line in errors.splitlines() if line.startswith("kernelcache: ")]
    return [", ".join(line.split(", ")[:2]) for line in lines if line.endswith(" saved") and line[0].isdigit()]
