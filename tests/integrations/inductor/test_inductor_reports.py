"""What a run's report says of torch.compile: the root of its misses, and where its time went."""

import pytest

from tests.integrations.inductor.torch_nodes import ForkedNode

pytestmark = pytest.mark.slow

JOB = """
def old(x):
    return x.sin().sum()

def new(x):
    return (x.cos() @ x).exp().sum(0)

torch.compile(globals()[sys.argv[1]])(torch.ones(8, 8, dtype=getattr(torch, sys.argv[2])))
"""


def test_a_new_or_changed_graph_is_the_root_and_its_kernels_are_no_mysteries(tmp_path):
    def run(number, *arguments):
        node = ForkedNode(tmp_path / f"node{number}", JOB, remote=tmp_path / "remote")
        node.environment["KERNELCACHE_JOB"] = "train"
        report = node.run_reported(*arguments)[1]
        return report, [each for each in report["events"] if each["outcome"] == "miss"], node.stderr

    run(0, "old", "float32")
    report, misses, summary = run(1, "new", "float32")
    (graph,) = [each for each in misses if each["name"] == "new (forward)"]
    kernels = [each for each in misses if each["name"].startswith("cpp_")]
    assert {(each["root"], each["cause"]) for each in kernels} == {(graph["id"], "new")}
    assert (report["cause"][:5], report["cause"][-7:], report["saved_seconds"]) == ("new (", " is new", 0)
    assert "cpp_" not in summary
    report, *_ = run(2, "new", "float64")
    assert report["cause"].startswith("inputs float32 -> float64 in new (")
    report, misses, _ = run(3, "new", "float64")
    assert (misses, set(report["spent"])) == ([], {"tracing", "loading"})


def test_the_precompiled_header_is_charged_to_no_kernel(tmp_path):
    slow_header = """
import functools, time, torch._inductor.codecache as codecache
from kernelcache.integrations.inductor import cpp

def slow(original, header, *rest, **more):
    def build(*rest, **more):
        # It passes for an hour's work.
        now = time.perf_counter
        time.perf_counter = lambda: now() + 3600
        return original(*rest, **more)
    return cpp.put_off_header(build, header, *rest, **more)

config.cpp_cache_precompile_headers = True
codecache._precompile_header = functools.partial(slow, codecache._precompile_header.__wrapped__)
"""
    report = ForkedNode(tmp_path / "node", slow_header + JOB).run_reported("old", "float32")[1]
    (kernel,) = [each for each in report["events"] if each["name"].startswith("cpp_")]
    assert kernel["seconds"] < 3600 <= report["spent"]["compiling"]


def test_a_timeout_in_a_graphs_lookup_reaches_the_job_and_is_no_reason_to_retrace(tmp_path):
    code = """
    import signal, torch._inductor.compile_fx
    from kernelcache.integrations.inductor.graph_lookup import AutogradLookup

    def ring(*_):
        raise TimeoutError("the job's own")

    signal.signal(signal.SIGUSR1, ring)
    AutogradLookup.prove = lambda *_: signal.raise_signal(signal.SIGUSR1)
    try:
        torch.compile(lambda x: x + 1)(torch.ones(2))
    except Exception as error:
        print(error)
    """
    output, report = ForkedNode(tmp_path / "node", code).run_reported()
    assert "the job's own" in output
    assert (report["retraced"], report["errors"]) == (0, 0)
