"""`triton_key()` is remembered, and is always what Triton itself would compute."""

import os
import shutil
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.integrations.triton.triton_nodes import TritonNode

pytestmark = pytest.mark.slow

# It prints the key, and whether the library was read for it.
KEY = """
import json, sys, triton
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
module = next(each for each in (triton.runtime.cache, triton.compiler.compiler) if hasattr(each, "triton_key"))
print(json.dumps([module.triton_key(), any(path.endswith("libtriton.so") for path in opened)]))
"""


@pytest.fixture
def installed(tmp_path):
    """A Triton of the test's own, as an installer leaves it. Only its library and its modules are copies."""
    wheel = distribution("triton")
    record = next(Path(wheel.locate_file(file)) for file in wheel.files if file.name == "RECORD")

    def copy(source, destination):
        is_copied = source.endswith((".py", "libtriton.so"))
        (shutil.copy if is_copied else os.symlink)(source, destination)

    site = tmp_path / "site"
    shutil.copytree(wheel.locate_file("triton"), site / "triton", copy_function=copy, ignore=lambda *_: ["include"])
    shutil.copytree(record.parent, site / record.parent.name, copy_function=shutil.copy)
    yield site
    shutil.rmtree(site)


def test_a_fresh_node_hashes_no_library_and_any_change_is_seen(installed, tmp_path, cli):
    def node(name):
        made = TritonNode(tmp_path / name, remote=tmp_path / "remote", strict=True, with_tritons_hash=False)
        made.environment["PYTHONPATH"] = os.pathsep.join([str(installed), os.environ.get("PYTHONPATH", ".")])
        return made

    def true_key():
        return first.job(KEY, KERNELCACHE_ADAPTERS="none")[0]

    first = node("first")
    original = true_key()
    assert first.job(KEY) == [original, True]
    installed = installed.rename(tmp_path / "moved")
    try:
        first = node("second")
        assert first.job(KEY) == [original, False]
        assert cli("ls", *first.store, "--json") == []

        module = installed / "triton/language/math.py"
        module.write_text(module.read_text() + "# An edit.\n")
        edited = true_key()
        assert edited != original
        assert first.job(KEY) == [edited, True]

        # The size and the time stay. The byte is in the table of sections, which the loader does not read.
        library = installed / "triton/_C/libtriton.so"
        status = library.stat()
        with library.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\x01")
        os.utime(library, ns=(status.st_atime_ns, status.st_mtime_ns))
        patched = true_key()
        assert patched != edited
        assert first.job(KEY) == [patched, True]
        assert first.job(KEY) == [patched, False]

        # RECORD now looks newer than the library, and is wrong. No other node may be told its key.
        next(installed.glob("*.dist-info/RECORD")).touch()
        module.write_text(module.read_text() + "# Another.\n")
        before = cli("ls", "--all", "--remote", tmp_path / "remote", "--json")
        assert first.job(KEY)[1]
        assert len(cli("ls", "--all", "--remote", tmp_path / "remote", "--json")) == len(before) == 2
    finally:
        installed.rename(tmp_path / "site")


def test_a_run_that_only_asked_for_the_key_has_used_no_kernel(tmp_path):
    node = TritonNode(tmp_path / "node")
    assert "nothing recorded" in node.kernelcache("run", "--record", tmp_path / "r.kcb", *node.command(KEY)).stderr
    assert "no kernel was used" in node.kernelcache("prewarm", "--target", "90", *node.command(KEY), status=1).stderr
