"""A seeded sample of tools/vary/torch_settings.py, and a check that the tool can fail."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.processes import ROOT, require

pytestmark = pytest.mark.slow


def test_a_sample_of_changes_finds_only_the_fact_that_was_taken_out_of_the_proofs():
    require(find_spec("torch"), "torch is missing; `make test-frameworks` installs it")
    planted = "switch cuda.enable_flash_sdp(False)"
    options = ("--sample", "8", "--seed", "1", "--also", planted, "--without", "flash_sdp")
    tool = subprocess.run(
        [sys.executable, ROOT / "tools/vary/torch_settings.py", *options], capture_output=True, text=True, timeout=900
    )
    found = [line for line in tool.stdout.splitlines() if line.startswith("DIFFERENT: ")]
    assert (tool.returncode, found) == (1, [f"DIFFERENT: {planted}"]), tool.stdout + tool.stderr
