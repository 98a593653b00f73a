"""A child that is forked while another thread imports a module waits for ever when it imports the same one."""

import pytest

import kernelcache as kc
from tests.artifacts import entry
from tests.processes import run

pytestmark = pytest.mark.interpreter

JOB = """
import threading
import numpy as np
import kernelcache as kc
from kernelcache.support import forks
from kernelcache.storage.remote import tier

ungated = []
def watch(event, arguments):
    if event == "import" and not forks.no_fork()._is_owned():
        ungated.append(arguments[0])

sys.addaudithook(watch)
x = np.ones((3, 4), "float32")
two_kernels = kc.jit(lambda x: (np.exp(x).sum(0), np.tanh(x.T @ x).max(1)))
two_kernels.submit(x).result()
two_kernels.compile_async(x, target="sm_90").result()
kc.Cache(toolchain="any").get_or_compile(kc.Key({"source": "other"}), lambda: b"binary")
try:
    kc.jit(lambda x: np.exp(x).sum(1), cache=kc.Cache(strict=True, bundles=[sys.argv[1]]))(x)
except kc.CacheMissError:
    tier._finish()
    found = [list(ungated), kc.stats().errors]
    import json
    print(json.dumps(found))
"""


def test_a_job_imports_nothing_while_a_fork_could_happen(url, folder, tmp_path, cli):
    kc.Cache().insert(entry("a"))
    cli("export", tmp_path / "a.kcb")
    for node in ("compiles", "hits"):
        env = {"KERNELCACHE_REMOTE": url, "KERNELCACHE_DIR": tmp_path / node}
        assert run(JOB, tmp_path / "a.kcb", env=env, prelude="import os, sys\n") == ([[], 0], "")
