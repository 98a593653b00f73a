"""A short run of tools/stress.py."""

import pytest

from tests.processes import ROOT, start


@pytest.mark.slow
def test_the_stress_tool_finds_nothing():
    code = "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    process = start(code, ROOT / "tools/stress.py", "--seconds", "6", "--workers", "4")
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0, out + err
    assert "0 wrong kernels, 0 failed calls" in out
    assert "0 wrong, 0 failed, 0 hung" in out
    assert ": 0 revoked builds used, 0 failed" in out
