"""The page, with real jobs that run, are lost and fail, over several days and hosts."""

import json
import os
import signal
import sys
from contextlib import suppress

import pytest

import kernelcache as kc
from kernelcache.events.report_reader import read_report
from kernelcache.workflows.sharing import report_entries
from tests.cli.jobs import KERNELCACHE, family, number_from, started
from tests.nodes import FreshNode, script
from tests.processes import PRELUDE, ROOT, wait_until
from tests.server.pages import fits_a_phone, follow

pytestmark = pytest.mark.slow

# Entries with these origins are put in by hand: test_page_libraries.py has the real ones of the first three, and
# the others need a CUDA build of torch.
BY_HAND = ["cc", "inductor", "triton", "cute", "flashinfer", "helion", "tilelang", "vllm"]
LIBRARIES = """
import cupy_modules, jax, warp
from cuda.core import Program, ProgramOptions
from kernelcache.integrations.cuda_core import ProgramCache

@warp.kernel
def step():
    pass

warp.launch(step, dim=1, device="cpu")
jax.jit(lambda x: x + 1)(1)
Program("__global__ void k() {}", "c++", ProgramOptions(arch="sm_90")).compile("cubin", cache=ProgramCache())
cupy_modules.replace_the_gpu()
cupy_modules.compile_source("__global__ void scale() {}")
"""
JOB = f"""{PRELUDE}
kc.jit(lambda x: x + x)(np.ones(4, sys.argv[1]))
kc.compile_cuda("__global__ void fill() {{}}", target="sm_90")
cache = kc.Cache()
for origin in {BY_HAND}:
    its_key = kc.Key({{"kernel": origin}}, "sm_90", "1.0")
    with cache.claim(its_key, name=f"{{origin}} kernel", origin=origin) as claim:
        if claim.entry is None:
            claim.publish(b"binary")
if sys.argv[2:]:
    print(os.getpid(), flush=True)
    time.sleep(600)
"""


def test_a_running_a_lost_and_a_failed_job_over_days_and_hosts(page, service, tmp_path):
    job = script(tmp_path, JOB)

    def run(name, *options, dtype="float32", stays=False, **environment):
        node = FreshNode(tmp_path / name, job, remote=service.url)
        command = [*KERNELCACHE, "run", "--job", name.partition("@")[0], "--report", node.root / "report", *options]
        command += ["--", sys.executable, node.script, dtype, *(["stay"] if stays else [])]
        return started(command, env=node.environment | {"KERNELCACHE_LABELS": "team=vision"} | environment)

    def row(name):
        page.goto(f"/?job={name}")
        return " ".join(" ".join(page.locator("#run-list tbody").all_inner_texts()).split())

    for days_ago, host in ((5, "gpu-1"), (2, "gpu-2")):
        with run(f"train@{host}") as process:
            assert process.wait() == 0
        earlier = read_report((tmp_path / f"train@{host}/report").read_bytes())
        moved = earlier._replace(id=f"{days_ago:016}", host=host, started=earlier.started - days_ago * 86_400)
        kc.Cache(service.store).insert(report_entries.entry_for(moved))
    with run("train@ci", "--require-warm", dtype="float64") as process:
        assert process.wait() == 1
    failed = json.loads((tmp_path / "train@ci/report").read_text())

    # On the service's own node a run is lost as soon as its process is gone. From another, only after a silence.
    on_its_node = {"KERNELCACHE_DIR": str(service.store), "KERNELCACHE_REMOTE": ""}
    with run("serve", stays=True) as serving, run("killed", stays=True, **on_its_node) as killed:
        number_from(serving), number_from(killed)
        wait_until(lambda: "running" in row("serve") and "running" in row("killed"))
        for pid in family(killed.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        killed.wait()
        wait_until(lambda: "lost" in row("killed"))
        follow(page, "killed")
        assert page.inner_text("#status b") == "lost"
        assert "its end was not seen" in page.inner_text("#state")

        page.goto("/?since=7d&label=team%3Dvision")
        states = page.locator("#run-list .status").all_inner_texts()
        assert sorted(map(str.strip, states)) == ["exit 0", "lost", "ok", "ok", "ok", "ok", "running"]
        for text in ("gpu-1", "5 days ago", "gpu-2", "2 days ago"):
            assert text in page.inner_text("#run-list")
        assert page.locator(".bars .used").count() >= 3
        assert fits_a_phone(page)

    assert "failed" in row("train&cold=1")
    follow(page, "train")
    assert failed["id"] in page.url
    assert page.inner_text("#status b") == "failed"
    assert "--require-warm" in page.inner_text("#failure")
    assert "ok" not in page.inner_text("main").split()
    reason = page.inner_text("#kernels .reason")
    assert "float32[i0] -> float64[i0]" in reason
    assert page.locator("#kernels .reason a").count() == 1
    follow(page, "<lambda>")
    assert page.inner_text("#why .reason") == reason
    assert failed["id"][:8] in page.inner_text("#why")

    FreshNode(tmp_path / "all", script(tmp_path, LIBRARIES), ROOT / "tools/cupy_modules.py", remote=service.url).run()
    page.goto("/")
    origins = sorted([*BY_HAND, "cuda", "cuda.core", "cupy", "jax", "jit", "warp"])
    assert sorted(page.locator("#origins a").all_inner_texts()) == origins
    for origin in origins:
        page.goto(f"/?origin={origin}")
        page.locator("#entry-list tbody a").first.click()
        page.wait_for_selector("#why")
        assert "From the report of run" in page.inner_text("#why"), origin
