"""A pytest plugin that orders the tests for a GPU, and sums up or forbids skips.

Markers alone put a test in a tier: `gpu`, else `slow`, else none for the quick tier. The Makefile selects by them.
"""

import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.processes import NEEDS_ROOT

TESTS = Path(__file__).parent
_SLOW_AS_A_WHOLE = re.compile(r"^pytestmark = .*mark\.slow", re.MULTILINE)
# The start of a test's id under tests/, riskiest first, so that a run that is cut short has still told the most.
GPU_ORDER = (
    "compilers/",
    "cli/test_demo.py",
    "integrations/",
    "jitting/test_tensor",
    "cli/",
    "jitting/test_reductions.py",
    "jitting/test_cuda.py",
    "jitting/test_ahead.py",
)
# These come after every test that is not named above.
GPU_SWEEPS = ("jitting/test_ops.py", "jitting/test_random_graphs.py")


def pytest_ignore_collect(collection_path, config):
    """Keeps the quick tier from importing a file that is slow as a whole, which may need a framework."""
    is_quick = "not slow" in config.getoption("markexpr")
    if is_quick and collection_path.match("test_*.py") and _SLOW_AS_A_WHOLE.search(collection_path.read_text()):
        return True
    return None


def pytest_pycollect_makemodule(module_path, parent):
    if _only_gpu(parent.config):
        return _OptionalModule.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if _only_gpu(config):
        items.sort(key=_gpu_rank)
    else:
        # They take minutes, for which the other workers would be idle if they came last. xdist gives each worker a
        # stretch of the list, so the second goes where another worker starts.
        items.sort(key=lambda item: "/vllm/" not in item.nodeid)
        for item in [item for item in items if "/test_plan_on_ray.py" in item.nodeid]:
            items.remove(item)
            items.insert((len(items) + 1) // 2, item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        _forbid_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if not _only_gpu(collector.config):
        _forbid_skip_in_ci(report)
    return report


def pytest_terminal_summary(terminalreporter):
    """Prints a line for each reason to skip, where `-rs` prints one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}", yellow=True)


class _OptionalModule(pytest.Module):
    """A test file that is skipped if it imports a package that is missing, as a GPU machine may have no index."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name and not _is_ours(cause.name):
                # pytest leaves the half-run module behind, which would break the files that import from it.
                sys.modules.pop(self.nodeid.removesuffix(".py").replace("/", "."), None)
                pytest.skip(f"{self.nodeid} needs {cause.name}")
            raise


def _forbid_skip_in_ci(report):
    if (
        os.environ.get("CI")
        and report.skipped
        and not hasattr(report, "wasxfail")
        and NEEDS_ROOT not in report.longrepr[2]
    ):
        report.outcome = "failed"
        report.longrepr = f"with CI set, only GPU tests may skip. {report.longrepr[2]}"


def _is_ours(module):
    return (TESTS.parent / module.partition(".")[0]).is_dir()


def _only_gpu(config):
    return config.getoption("markexpr").split()[:1] == ["gpu"]


def _gpu_rank(item):
    name = item.nodeid.removeprefix("tests/")
    if name.startswith(GPU_SWEEPS):
        return len(GPU_ORDER) + 1
    return next((rank for rank, start in enumerate(GPU_ORDER) if name.startswith(start)), len(GPU_ORDER))
