"""The page's runs and its hit rate, in Chromium."""

import os
import sys
import time

import pytest

import kernelcache as kc
from kernelcache.events.comparisons import Comparison, verification_of
from kernelcache.events.run_log import RunLog
from kernelcache.server import uses
from kernelcache.server.page.hit_rate import format_rate
from kernelcache.settings.folder import Folder
from kernelcache.workflows.sharing import report_entries
from tests.artifacts import entry, key, record_file
from tests.nodes import FreshNode
from tests.processes import PRELUDE, wait_until
from tests.server.pages import add_reports, event, fits_a_phone, follow, report

JOB = """
for dtype in sys.argv[1:]:
    try:
        kc.jit(lambda x: x + x)(np.ones(4, dtype))
    except kc.KernelCacheError:
        pass
"""


@pytest.fixture
def fresh_node(tmp_path, service):
    (script := tmp_path / "double.py").write_text(PRELUDE + JOB)

    def make(*, has_compiler=True):
        node = FreshNode(tmp_path / os.urandom(4).hex(), script, remote=service.url)
        if not has_compiler:
            node.environment |= {"PATH": os.path.dirname(sys.executable), "CC": ""}
        return node

    return make


def hit_rate(page):
    page.goto("/")
    return page.inner_text("#hit-rate b")


@pytest.mark.slow
def test_a_node_with_no_compiler_has_its_misses_counted_with_and_without_a_report(page, service, fresh_node, cli):
    fresh_node().run("float32", cached=False)
    cli("stats", "--zero", "--dir", service.store)
    dtypes = ("float32", "float64", "int32", "int64")
    fresh_node(has_compiler=False).run(*dtypes, cached=False)
    assert hit_rate(page) == "25%"
    assert "1 of 4 lookups here, since the counters were last zeroed" in page.inner_text("#hit-rate")
    fresh_node(has_compiler=False).run(*dtypes)
    assert hit_rate(page) == "25%"
    assert "1 of 4 kernels that runs needed in the last 30 days" in page.inner_text("#hit-rate")
    assert "compiler" in page.inner_text("#run-list .cause")


@pytest.mark.slow
def test_a_real_run_leads_to_its_misses_and_keeps_its_kernels_recent(page, service, fresh_node, cli):
    node = fresh_node()
    node.run("float32")
    (first,) = cli("ls", "--json", "--dir", service.store)
    os.utime(record_file(service.store, first["id"]), (time.time() - 40 * 86_400,) * 2)
    page.goto("/")
    assert "40 days ago" in page.inner_text("#entry-list")
    # For so long, the service takes its own mark of the first use for recent enough.
    time.sleep(uses._LAG_SECONDS)
    node.run("float32", "float64")
    assert hit_rate(page) == "33.3%"
    assert "days ago" not in page.inner_text("#entry-list")
    assert "a new variant" in page.inner_text("#run-list .cause")
    follow(page, "double.py")
    assert "float64" in page.inner_text("#kernels .reason")
    assert page.locator("#kernels td:nth-child(2)").all_inner_texts() == ["miss", "hit (disk)"]
    follow(page, "<lambda>")
    assert "float64" in page.inner_text("#parts")


def test_another_compilers_build_is_one_hit_and_a_miss_is_one_miss(service, node, cli):
    def counts():
        figures = cli("stats", "--json", "--dir", service.store)
        return figures["disk_hits"], figures["misses"]

    for number in range(5):
        kc.Cache(service.store).insert(entry(number, toolchain="older"))
    lenient = node(service.url, toolchain="any")
    assert all(lenient.get(key(number)) for number in range(5))
    assert counts() == (5, 0)
    assert b"<b>100%</b>" in service.request("GET", "/")[1]
    assert not lenient.get(key("absent"))
    cli("runs", "--remote", service.url)
    assert counts() == (5, 1)
    # This one is counted only when its job has not come back for the other build, and so after any of those above.
    assert not node(service.url).get(key(0))
    wait_until(lambda: counts() != (5, 1))
    assert counts() == (5, 2)


@pytest.mark.slow
def test_the_chart_and_the_list_of_runs(page, service):
    misses = [event(f"gemm {size}", seconds=size, reason=f"BLOCK 64 -> {size}", rank=0) for size in (1, 2, 3, 4, 5)]
    broken = report("eval", *misses, misses[4]._replace(rank=1), event("x", "bypass"), days_ago=2, status=-9)
    warm = report("train", event("gemm", "hit", 360_000, times=3), event("norm"), days_ago=-0.001, host="gpu-12")
    local = report("numba job", days_ago=1, not_covered={"numba": "it has no adapter"})
    add_reports(service, broken, warm, report("train", event("gemm", "hit", times=89), days_ago=100))
    for each in (local, warm):
        RunLog(Folder(str(service.store), private=False)).add(each)
    assert hit_rate(page) == "27.3%"
    assert page.inner_text("#saved b") == "100 h"
    bars = page.locator(".bars .used")
    heights = [bar.locator("span").bounding_box()["height"] / bar.bounding_box()["height"] for bar in bars.all()]
    assert heights == pytest.approx([0, 0.75], abs=0.01)
    page.get_by_text("The chart's figures").click()
    assert page.locator("#chart td:nth-child(2)").all_inner_texts() == ["75%", "-", "0%"]
    for period, rate in (("24 hours", "75%"), ("52 weeks", "92%")):
        follow(page, period)
        assert page.inner_text("#hit-rate b") == rate
        assert f"in the last {period}" in page.inner_text("#hit-rate")

    follow(page, "All 4 runs")
    assert page.locator("#run-list a.job").all_inner_texts() == ["train", "numba job", "eval", "train"]
    assert page.locator("#run-list li").all_inner_texts()[1:] == [
        "nothing went through the cache",
        "not covered: numba",
        *(f"gemm {size} missed: BLOCK 64 -> {size}" for size in (5, 4, 3)),
        "and 3 more",
    ]
    page.get_by_label("Job").fill("TR*")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.inner_text("#runs h2") == "2 runs"
    assert "98.9% in the last 52 weeks" in page.inner_text("#chart")
    page.goto("/?view=runs")
    follow(page, "Misses")
    follow(page, "eval")
    assert page.inner_text("#status b") == "signal 9"
    assert page.locator("#kernels tbody tr").count() == 7
    follow(page, "Rank")
    assert page.inner_text("#kernels td[data-label=rank]") == "1"
    assert fits_a_phone(page)
    page.goto(f"/?run={local.id[:8]}")
    assert "it has no adapter" in page.inner_text("#not-covered")

    record_file(service.store, report_entries.entry_id_of(broken)).write_bytes(b"damaged")
    assert page.goto(f"/?run={broken.id}").status == 404
    service.request("DELETE", f"/v2/entries/{report_entries.entry_id_of(broken)}")
    assert hit_rate(page) == "75%"


def test_a_rate_is_100_percent_only_of_all_and_0_only_of_none():
    rates = [format_rate(hits, 100_000) for hits in (0, 1, 25_000, 99_999, 100_000)]
    assert rates == ["0%", "0.1%", "25%", "99.9%", "100%"]


def test_a_run_shows_what_was_retraced_and_what_verify_found(page, service):
    verify = verification_of([Comparison("gemm", "triton", "0" * 64, "different", "-<b>old\n+new")])
    add_reports(service, report("checked", event("step", "retraced", 0.0, "a custom op"), verify=verify))
    page.goto("/?view=runs")
    assert "1 retraced" in page.inner_text("#run-list")
    assert "1 different" in page.inner_text("#run-list")
    follow(page, "checked")
    assert "0 bypassed, 1 retraced" in page.inner_text("#hit-rate")
    assert "a custom op" in page.inner_text("#kernels")
    assert "-<b>old\n+new" in page.inner_text("#verified pre")
    assert fits_a_phone(page)
