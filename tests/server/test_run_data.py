"""At the service, reports and jobs' lists have room of their own, and a report changes until it is final."""

import os
import re
import time

import pytest

import kernelcache as kc
from kernelcache.entries import run_entries
from kernelcache.entries.record import encode
from kernelcache.entries.run_entries import BOUNDS, REPORT_PREFIX, Bound, heartbeat_key, list_key, removals_key
from kernelcache.server.page.reports import Reports
from kernelcache.server.served import Served
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local.opening import store_in
from kernelcache.workflows.sharing.report_entries import entry_for
from tests.server.pages import event, report
from tests.servers import Service, connect

LIMIT = 100_000


def kernel(size=10_000, **fields):
    return kc.Entry(kc.Key({"n": os.urandom(8).hex()}), os.urandom(size), **fields)


def run_data(name, size=10_000):
    """Makes an entry of each kind."""
    keys = run_entries.report_key("job", name), heartbeat_key("job", name), list_key(name, "sm_90"), removals_key(name)
    return [kc.Entry(key, os.urandom(size), role="memo") for key in keys]


@pytest.fixture
def served(folder):
    return Served(store_in(choose_folder(str(folder))), read_settings(max_size=LIMIT))


def put(served, *entries):
    for entry in entries:
        served.put(entry.id, encode(entry).data)
    return {entry.id for entry in entries}


def test_kernels_evict_no_run_data_and_prune_removes_none(served, cli):
    kept = put(served, *run_data("first"))
    kernels = [put(served, kernel()).pop() for _ in range(30)]
    assert set(served.store.ids()) == kept | set(kernels[-9:])
    assert "Removed 5 entries" in cli("prune", "--max-size", LIMIT // 2)
    assert "Removed 4 entries" in cli("prune", "--older-than", "0s")
    assert set(served.store.ids()) == kept


def test_run_data_evicts_no_kernel_and_each_kind_is_bounded(served):
    kernels = put(served, *(kernel() for _ in range(9)))
    for number in range(30):
        latest = put(served, *run_data(str(number)))
        for prefix in BOUNDS:
            assert sum(row.bytes for row in served.store.rows(prefix)) <= LIMIT
    assert kernels | latest <= set(served.store.ids())
    assert [len(served.store.ids(prefix)) for prefix in BOUNDS] == [9, 9, 9, 1]
    put(served, kernel())
    assert served.store.usage()[0] == 9


def test_the_number_of_reports_is_bounded_and_the_latest_stay(served, monkeypatch):
    monkeypatch.setitem(BOUNDS, REPORT_PREFIX, Bound(5, LIMIT))
    for number in range(12):
        put(served, entry_for(report(f"job {number}")))
        assert len(served.store.ids()) <= 5
    assert [run.job for run in Reports(served).summaries(None, 4)] == [f"job {number}" for number in (11, 10, 9, 8)]


def test_the_page_follows_a_run_until_it_ends(served, monkeypatch):
    reports, first = Reports(served), report("train", event("a"), state="running", status=None, seconds=1.0)
    second = report("train", event("a"), event("b"), id=first.id, started=first.started, state="running", seconds=2.0)

    def shown():
        (summary,) = reports.summaries()
        assert reports.whole(summary).state == summary.state
        return summary.state, summary.totals.misses, len(reports.compiled(summary).costliest)

    put(served, entry_for(first))
    assert shown() == ("running", 1, 1)
    later = time.time() + 120
    monkeypatch.setattr(time, "time", lambda: later)
    assert shown() == ("lost", 1, 1)
    put(served, entry_for(second), entry_for(first))
    assert shown() == ("running", 2, 2)
    put(served, entry_for(second._replace(state="ended")), entry_for(first._replace(seconds=9.0)))
    put(served, entry_for(first._replace(state="ended", seconds=9.0)))
    assert shown() == ("ended", 2, 2)


def test_the_page_stats_and_the_metrics_count_the_same_entries(tmp_path, cli):
    with Service(tmp_path / "server") as service:
        remote = connect(service.url)
        for entry in (kernel(), kernel(role="tuning"), kernel(role="memo"), *run_data("x"), entry_for(report("job"))):
            remote.upload(encode(entry), None)
        page, metrics = (service.request("GET", path)[1].decode() for path in ("/", "/metrics"))
        assert cli("stats", "--dir", service.store, "--json")["entries"] == 3
    assert "\nkernelcache_entries 3.0\n" in metrics
    assert re.search(r'(?s)id="count".*?>\s*(\d+)\s*<', page)[1] == "3"
