"""Real processes for tests."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from tests.artifacts import SOURCE

ROOT = Path(__file__).parent.parent
PRELUDE = "import json, os, signal, sys, threading, time\nimport numpy as np\nimport kernelcache as kc\n" + SOURCE
# A prelude for tests of what gets imported. It passes for a user other than root, who preloads some modules.
NOT_ROOT = "import os, sys\nos.geteuid = lambda: 1000\n"
TIMEOUT = 240
# The start of the one kind of reason to skip that CI allows outside the GPU tier.
NEEDS_ROOT = "needs root: "


def start(code, *args, env=None, wrapper=(), prelude=PRELUDE, **options):
    """A variable set to None in `env` is removed."""
    environment = {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    source, args = prelude + textwrap.dedent(code), [*map(str, args)]
    # Importing NumPy takes longer than most of these processes do.
    if len(re.findall(r"\bnp\b", " ".join([source, *args]))) == 1:
        source = source.replace("import numpy as np\n", "\n")
    command = [*wrapper, sys.executable, "-c", source, *args]
    return subprocess.Popen(command, env=environment, text=True, **pipes, **options)


def finish(process):
    """Returns the last line of its output as JSON, and its stderr."""
    try:
        out, err = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return json.loads(out.splitlines()[-1]) if out.strip() else None, err


def run(code, *args, **options):
    return finish(start(code, *args, **options))


def race(codes):
    """Starts each piece of code at the same moment, once all of the processes are ready."""
    processes = [start("print(flush=True); sys.stdin.readline()\n" + textwrap.dedent(code)) for code in codes]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()
    return [finish(process) for process in processes]


def require(available, reason):
    """Skips on a contributor's machine, and fails in CI, where only GPU tests may skip."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_privilege(available, reason):
    """As `require`, but for a user other than root it skips in CI too, since nothing can be installed to help."""
    if not available and os.geteuid() != 0:
        pytest.skip(f"{NEEDS_ROOT}{reason}")
    require(available, reason)


def only_loopback():
    """Returns the start of a command whose network has only loopback, as vLLM and the like ask outside addresses."""
    unshare = ["unshare", "--map-root-user", "--net"]
    require(shutil.which("ip"), "it needs iproute2")
    require_privilege(shutil.which("unshare") and not subprocess.run([*unshare, "true"]).returncode, "no namespaces")
    return [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
