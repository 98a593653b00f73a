import os
import shutil
from pathlib import Path

import pytest

from tests.artifacts import record_files
from tests.processes import finish, run, start

JOB = Path(__file__).with_name("triton_job.py")
RUN_JOB = f"import runpy; runpy.run_path({str(JOB)!r}, run_name='__main__')"


@pytest.fixture(autouse=True)
def _manager(folder, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "triton"))
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "kernelcache.integrations.triton:TritonCacheManager")


def test_a_kernel_is_one_entry_that_hits_after_a_move_and_is_rebuilt_if_damaged(folder, tmp_path, monkeypatch, cli):
    cold, _ = run(RUN_JOB)
    moved = shutil.move(folder, tmp_path / "moved")
    monkeypatch.setenv("KERNELCACHE_DIR", str(moved))
    assert not cold["hit"]
    assert run(RUN_JOB) == (cold | {"hit": True}, "")
    (row,) = cli("ls", "--target", "sm_90", "--json")
    shown = cli("show", row["id"])
    assert row["name"] == "double"
    assert all(part in shown for part in ("no recipe", "double.ptx", "registers"))
    assert cli("stats", "--json").items() >= {"entries": 1, "compiles": 1, "misses": 1, "disk_hits": 1}.items()
    (file,) = record_files(moved)
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    (rebuilt, warning), (warm, _) = run(RUN_JOB), run(RUN_JOB)
    assert rebuilt == cold
    assert warm["hit"]
    assert "checksum" in warning
    assert not list((tmp_path / "tmp").iterdir())
    assert not (tmp_path / "triton").exists()


def test_a_compiled_launcher_hits_in_a_new_process():
    code = '''
    from triton.runtime.build import compile_module_from_src
    source = """#include <Python.h>
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", "It loaded."};
    PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }"""
    print(json.dumps([compile_module_from_src(source, "launcher").__doc__, kc.stats().disk_hits]))
    '''
    assert [run(code)[0] for _ in range(2)] == [["It loaded.", 0], ["It loaded.", 1]]


def test_dumps_still_go_where_people_look_for_them(tmp_path, cli):
    run("from triton.runtime.cache import get_dump_manager; get_dump_manager('ab').put('text', 'k.ttir')")
    assert [path.read_text() for path in tmp_path.glob("triton/.triton/dump/*/k.ttir")] == ["text"]
    assert not cli("ls")


def test_the_folder_of_a_killed_process_is_removed_by_a_later_one(tmp_path):
    code = "from triton.runtime.cache import get_cache_manager; get_cache_manager('ab').put('text', 'k.json')\n"
    start(code + "os.kill(os.getpid(), 9)").communicate()
    (abandoned,) = (tmp_path / "tmp").iterdir()
    alive = start(code + "print(flush=True), sys.stdin.readline()")
    alive.stdout.readline()
    for each in (tmp_path / "tmp").iterdir():
        os.utime(each, (0, 0))
    run(code)
    (kept,) = (tmp_path / "tmp").iterdir()
    finish(alive)
    assert kept != abandoned
