"""Small projects that are built through kernelcache-cc, and by the compiler alone."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from elftools.elf.elffile import ELFFile

from kernelcache.events.counters import totals
from kernelcache.integrations.launcher.wiring import LAUNCHER
from kernelcache.settings.folder import Folder
from tests.processes import TIMEOUT, require


def compiler(name):
    """Returns a compiler's path. nvcc is the one from NVIDIA's wheels, if they are installed."""
    if name == "nvcc":
        package = importlib.util.find_spec("nvidia")
        found = [Path(folder, "cu13/bin/nvcc") for folder in package.submodule_search_locations] if package else []
        path = next(filter(Path.exists, found), shutil.which(name))
    else:
        path = shutil.which(name)
    require(path, f"{name} is missing; see CONTRIBUTING.md")
    return str(path)


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def code_and_data(path):
    with open(path, "rb") as file:
        sections = ELFFile(file).iter_sections()
        return {each.name: each.data() for each in sections if each.name.startswith((".text", ".data", ".rodata"))}


class Project:
    """A folder of sources with a cache of its own, unless it is given another's."""

    def __init__(self, root, files, **variables):
        self.root = Path(root)
        self.root.mkdir(parents=True)
        self.variables = {"KERNELCACHE_DIR": f"{root} cache", "KERNELCACHE_REMOTE_TIMEOUT": "30"} | variables
        for name, text in files.items():
            self.write(name, text)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def read(self, name):
        return (self.root / name).read_bytes()

    def start(self, *words, **variables):
        environment = os.environ | {name: str(value) for name, value in (self.variables | variables).items()}
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(list(map(str, words)), cwd=self.root, env=environment, errors="replace", **pipes)

    def run(self, *words, status=0, **variables):
        """Runs a command, and keeps what it printed."""
        with self.start(*words, **variables) as process:
            self.stdout, self.stderr = process.communicate(timeout=TIMEOUT)
        assert process.returncode == status, self.stderr
        return self.stdout

    def build(self, *words, **options):
        """Runs a command through the launcher, and returns "hit", "miss", "bypass", or "" if it was not counted."""
        before = self.counts()
        self.run(*LAUNCHER, *words, **options)
        return " ".join(outcome for outcome, count in self.counts().items() if count != before[outcome])

    def counts(self):
        stats = totals(Folder(str(self.variables["KERNELCACHE_DIR"]), private=False))
        hits = stats.disk_hits + stats.bundle_hits + stats.remote_hits
        return {"hit": hits, "miss": stats.misses, "bypass": stats.bypassed, "error": stats.errors}

    def stored(self):
        """Lists the records in its cache."""
        return list(Path(self.variables["KERNELCACHE_DIR"]).rglob("*.kce"))

    def kernelcache(self, *words):
        return self.run(sys.executable, "-m", "kernelcache", *words)

    def dependencies(self, name):
        """Returns what make reads in a depfile: its targets, and the real paths that the first depends on."""
        rules = self.read(name).decode().replace("\\\n", " ").replace("\\ ", "\0").splitlines()
        targets = [rule.partition(":")[0].strip() for rule in rules if rule.strip()]
        paths = (word.replace("\0", " ") for word in rules[0].partition(":")[2].split())
        return targets[0], len(targets) > 1, {os.path.realpath(self.root / path) for path in paths}
