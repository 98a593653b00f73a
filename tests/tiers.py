"""A pytest plugin that divides the tests into tiers, orders those for a GPU, and sums up or forbids skips.

Each test is in exactly one tier:

- `gpu`, if it has that marker;
- else `frameworks`, if it is under tests/frameworks or is marked `install` or `slow`;
- else `quick`.

`--interpreter` selects across the last two: the tests whose outcome depends on Python's version.
"""

import os
import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests.processes import NEEDS_ROOT

TESTS = Path(__file__).parent
FRAMEWORKS = TESTS / "frameworks"
# These count as `slow` without a marker: they wait for timeouts, servers or a browser.
SLOW = (
    "test_a_server_that_hangs_or_dies_in_mid_run_costs_one_timeout_and_one_warning",
    "test_an_s3_url_with_keys_and_an_endpoint_takes_neither_from_the_environment",
    "test_s3_takes_the_standard_variables_and_profiles",
    "test_the_stress_tool_finds_nothing",
)
# What CI runs on the newest Python too: patterns for files under tests/, or for `file::test`.
INTERPRETER = (
    # Interrupts, forks, threads and imports.
    "support/*",
    "cache/test_claims.py",
    "cache/test_long_lives.py",
    "cache/test_races.py",
    "cache/test_waiting.py",
    "storage/remote/test_late_imports.py",
    # The start-up hook, and signals.
    "cli/test_run.py",
    "cli/test_run_signals.py",
    # What kc.jit reads from frames and bytecode, and its calls of Python's C API.
    "jitting/test_ahead.py",
    "jitting/test_hot_calls.py",
    "jitting/test_outside*.py",
    "jitting/test_pickling.py",
    "jitting/test_state*.py",
    "jitting/test_tracing.py",
    # The adapters.
    "integrations/test_*.py",
    "integrations/triton/test_triton_details.py",
    "integrations/triton/test_triton_globals.py",
    "integrations/triton/test_triton_inputs.py::*globals*",
    "integrations/triton/test_triton_tuning.py",
    # The others of these files take long, and test the library more than the interpreter.
    "integrations/jax/test_jax.py::*as_without_us*",
    "integrations/jax/test_jax.py::*before_install*",
    "integrations/warp/test_warp.py::*edited_within_a_process*",
    "integrations/inductor/test_inductor_graphs.py::*dynamo_leaves*",
)
# The start of a test's id under tests/, riskiest first, so that a run that is cut short has still told the most.
GPU_ORDER = (
    "compilers/",
    "cli/test_demo.py",
    "integrations/",
    "frameworks/",
    "cli/",
    "jitting/test_reductions.py",
    "jitting/test_cuda.py",
    "jitting/test_ahead.py",
)
# These come after every test that is not named above.
GPU_SWEEPS = ("jitting/test_ops.py", "jitting/test_random_graphs.py")


def pytest_addoption(parser):
    parser.addoption("--tier", choices=("quick", "frameworks"), help="run only this tier; `-m gpu` selects the third")
    parser.addoption("--interpreter", action="store_true", help="run only the tests that depend on Python's version")


def pytest_ignore_collect(collection_path, config):
    if collection_path == FRAMEWORKS and config.getoption("tier") == "quick":
        return True
    if (
        config.getoption("interpreter")
        and collection_path.match("test_*.py")
        and not _interpreter_tests(collection_path)
    ):
        return True
    return None


def pytest_pycollect_makemodule(module_path, parent):
    if _only_gpu(parent.config):
        return _OptionalModule.from_parent(parent, path=module_path)
    return None


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    # The S3 server takes 20 seconds to start.
    if item.originalname in SLOW or parameters.get("kind") == "s3":
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    if tier := config.getoption("tier"):
        _keep(config, items, lambda item: _tier_of(item) == tier)
    if config.getoption("interpreter"):
        _keep(config, items, _depends_on_interpreter)
    if _only_gpu(config):
        items.sort(key=_gpu_rank)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if _tier_of(item) != "gpu":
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


def _keep(config, items, is_wanted):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def _interpreter_tests(path):
    """Returns patterns for the names of a file's tests that depend on the interpreter."""
    name, parts = os.path.relpath(path, TESTS), [pattern.partition("::") for pattern in INTERPRETER]
    return [test or "*" for file, _, test in parts if fnmatch(name, file)]


def _depends_on_interpreter(item):
    is_named = any(fnmatch(item.name, pattern) for pattern in _interpreter_tests(item.path))
    return is_named and not item.get_closest_marker("gpu") and not item.get_closest_marker("install")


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


def _tier_of(item):
    if item.get_closest_marker("gpu"):
        return "gpu"
    if FRAMEWORKS in item.path.parents or item.get_closest_marker("install") or item.get_closest_marker("slow"):
        return "frameworks"
    return "quick"


def _gpu_rank(item):
    name = item.nodeid.removeprefix("tests/")
    if name.startswith(GPU_SWEEPS):
        return len(GPU_ORDER) + 1
    return next((rank for rank, start in enumerate(GPU_ORDER) if name.startswith(start)), len(GPU_ORDER))
