"""What `import kernelcache` loads, and when the rest comes."""

import os
import shutil
import signal
import sys

import pytest

from kernelcache.support.imports import import_now
from tests.processes import ROOT, require_privilege, run

pytestmark = pytest.mark.interpreter


def test_the_import_and_a_lookup_load_neither_numpy_nor_the_tracer(folder):
    code = """
    import json, kernelcache as kc
    kc.Cache().get_or_compile(kc.Key({}), bytes)
    heavy = lambda: sorted({"numpy", "kernelcache.jitting", "zstandard"} & set(sys.modules))
    before = heavy()
    kc.jit
    print(json.dumps([before, heavy()]))
    """
    assert run(code, prelude="import sys\n") == ([[], ["kernelcache.jitting", "numpy"]], "")


def test_a_process_that_drops_its_privileges_can_use_a_package_that_only_root_may_read(tmp_path):
    require_privilege(os.geteuid() == 0, "to be another user")
    shutil.copytree(ROOT / "kernelcache", tmp_path / "closed/kernelcache")
    (tmp_path / "closed").chmod(0o700)
    code = """
    import os, pickle, sys, kernelcache as kc
    assert "numpy" not in sys.modules
    pickle.loads(pickle.dumps(os.setuid))(61_003)
    import numpy as np
    cache = kc.Cache(disable=True)
    assert kc.__file__.startswith(sys.argv[1])
    kc.compile_cuda("__global__ void k() {}", target="sm_90", cache=cache)
    print(kc.jit(np.negative, cache=cache)(np.ones(3)).sum())
    """
    assert run(code, tmp_path, cwd=tmp_path / "closed", prelude="", env={"TMPDIR": "/tmp"}) == (-3, "")


def test_a_child_that_is_forked_during_an_import_can_drop_its_privileges(tmp_path):
    require_privilege(os.geteuid() == 0, "to be another user")
    shutil.copytree(ROOT / "kernelcache", tmp_path / "closed/kernelcache")
    (tmp_path / "closed/numpy.py").write_text("import __main__\n__main__.entered.set(), __main__.ended.wait()")
    (tmp_path / "closed").chmod(0o700)
    code = """
    import os, signal, subprocess, threading, kernelcache
    entered, ended = threading.Event(), threading.Event()
    threading.Thread(target=__import__, args=["numpy"]).start(), entered.wait()
    print(subprocess.run(["/bin/true"], preexec_fn=lambda: (signal.alarm(60), os.setuid(61_003))).returncode)
    ended.set()
    """
    assert run(code, cwd=tmp_path / "closed", prelude="")[0] == 0


INTERRUPTED_TWICE = "import signal\nfor _ in range(2): signal.raise_signal(signal.SIGINT)\nIS_WHOLE = True\n"


def test_ctrl_c_in_a_late_import_is_raised_once_the_module_is_whole(tmp_path, monkeypatch):
    (tmp_path / "interrupted.py").write_text(INTERRUPTED_TWICE)
    monkeypatch.syspath_prepend(tmp_path)
    # Whatever started the tests may have left the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            import_now("interrupted")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sys.modules.pop("interrupted").IS_WHOLE


def test_ctrl_c_ends_an_import_that_seems_stuck(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text(INTERRUPTED_TWICE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("kernelcache.support.interrupts.MAX_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        import_now("stuck")
    assert "stuck" not in sys.modules


def test_our_own_command_imports_logging_late_and_can_fork_beside_a_thread_that_logs():
    code = """
    import os, sys, threading, time, warnings
    sys.argv[0] = "kernelcache"
    from kernelcache.support import forks, log, threads, units
    log.inform(lambda: 1 / 0)
    assert "logging" not in sys.modules
    import logging
    entered = threading.Event()
    def log_inside_a_gate():
        with forks.no_fork():
            entered.set(), time.sleep(0.1), log.warn("heard")
    threading.Thread(target=log_inside_a_gate).start(), entered.wait()
    warnings.simplefilter("ignore")
    with forks.gates_closed():
        child = os.fork()
    print(os.waitpid(child, 0)[1]) if child else os._exit(0)
    """
    assert run(code, prelude="") == (0, "kernelcache: heard\n")
