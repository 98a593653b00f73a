"""Heartbeats and final reports on each kind of remote, and the bounds on run data."""

import os
import time

import pytest

import kernelcache as kc
from kernelcache.entries import run_entries
from kernelcache.entries.record import encode
from kernelcache.entries.run_entries import HEARTBEAT_PREFIX, LIST_PREFIX, REPORT_PREFIX, Bound
from kernelcache.events.report import RunReport, Totals
from kernelcache.settings.address import parse_address
from kernelcache.settings.labels import MAX_KEY_LENGTH, MAX_LABELS, MAX_VALUE_LENGTH
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import Refusal
from kernelcache.storage.remote.circuit_breaker import CircuitBreaker
from kernelcache.workflows.sharing import shared_runs
from kernelcache.workflows.sharing.report_entries import entry_for
from kernelcache.workflows.sharing.shared_runs import SharedRun, SharedRuns


def report(seconds=1.0, started=None, **fields):
    blank = RunReport(os.urandom(8).hex(), "train", "node", started or time.time(), seconds, None, Totals(), 0, {})
    return blank._replace(**{"state": "running"} | fields)


def ended(run):
    return run._replace(state="ended", status=0)


def states(remote, *arguments, **options):
    runs = SharedRuns(remote)
    found = [(run.state, run.seconds) for run in runs.summaries(*arguments, **options)]
    assert found == [(run.state, run.seconds) for run in map(runs.whole, runs.summaries(*arguments, **options))]
    return found


@pytest.fixture
def breaker(url):
    return CircuitBreaker(parse_address(url), 30)


@pytest.fixture
def folder_breaker(tmp_path):
    return CircuitBreaker(parse_address(tmp_path / "remote"), 30)


def test_a_heartbeat_replaces_the_last_and_never_the_final_report(breaker):
    remote, shared, run = breaker.remote(), SharedRun(breaker), report()
    for seconds in (1, 2):
        shared.beat(run._replace(seconds=seconds))
        assert states(remote) == states(remote, "train", 1) == [("running", seconds)]
    shared.finish(ended(run._replace(seconds=3)))
    shared.beat(run._replace(seconds=4))
    assert len(remote.list()) == 1
    # One that was already on its way.
    remote.upload(encode(entry_for(run._replace(seconds=5))), None, replace=True)
    assert states(remote) == states(remote, "train", 1) == [("ended", 3)]
    assert states(remote, "other") == []


@pytest.mark.parametrize("error", [-86_400, 86_400])
def test_a_nodes_clock_does_not_decide_whether_it_is_lost(folder_breaker, tmp_path, error):
    remote, shared = folder_breaker.remote(), SharedRun(folder_breaker)
    shared.beat(run := report(started=time.time() + error, updated=time.time() + error))
    assert states(remote) == [("running", 1)]
    (path,) = tmp_path.rglob("*.kce")
    os.utime(path, (time.time() - 120,) * 2)
    assert states(remote) == [("lost", 1)]
    shared.beat(run._replace(seconds=121))
    assert states(remote) == [("running", 121)]


def test_credentials_that_can_only_create_give_heartbeats_and_the_final_report(folder_breaker, monkeypatch):
    remote, shared, run = folder_breaker.remote(), SharedRun(folder_breaker), report()

    def refuse(*_):
        raise Refusal("AccessDenied")

    put = remote.put
    monkeypatch.setattr(remote, "put", lambda entry_id, data, replace: refuse() if replace else put(entry_id, data))
    monkeypatch.setattr(remote, "remove", refuse)
    for seconds in (1, 2, 3):
        shared.beat(run._replace(seconds=seconds))
        assert states(remote) == [("running", seconds)]
    shared.finish(ended(run._replace(seconds=4)))
    assert states(remote) == states(remote, None, 1) == [("ended", 4)]


def test_a_remote_that_lists_a_run_gets_its_end_after_an_outage(folder_breaker):
    shared, run = SharedRun(folder_breaker), report()
    shared.beat(run)
    folder_breaker.trip(Refusal("it was down"))
    shared.finish(ended(run))
    folder_breaker.recover()
    assert states(folder_breaker.remote()) == [("ended", 1)]


def test_old_jobs_heartbeats_do_not_hide_the_latest_runs(folder_breaker):
    remote, now = folder_breaker.remote(), time.time()
    SharedRun(folder_breaker).finish(ended(report(1, now - 20 * 86_400)))
    SharedRun(folder_breaker).finish(ended(report(2, now - 10)))
    for _ in range(5):
        SharedRun(folder_breaker).beat(report(864_000, now - 864_000))
    assert states(remote, None, 1) == [("ended", 2)]
    assert states(remote, since=now - 86_400) == [("ended", 2), *[("running", 864_000)] * 5]


def test_the_longest_summary_is_still_listed(folder_breaker):
    labels = {f"{number:é>{MAX_KEY_LENGTH}}": '"' * MAX_VALUE_LENGTH for number in range(MAX_LABELS)}
    versions = {f"library {number}": "1" * 100 for number in range(200)}
    run = report(job="🙂" * 200, labels=labels, versions=versions, cause="\x1b" * 300, failure="é" * 20_000)
    SharedRun(folder_breaker).finish(ended(run))
    runs = SharedRuns(folder_breaker.remote())
    (summary,) = runs.summaries()
    assert (summary.labels, summary.cause, runs.whole(summary).versions) == (labels, run.cause, versions)


@pytest.mark.parametrize("kind", ["folder", "redis"])
def test_runs_keep_each_kind_of_run_data_within_its_bound(breaker, node, uploaded, url, monkeypatch):
    for prefix in (REPORT_PREFIX, HEARTBEAT_PREFIX, LIST_PREFIX):
        monkeypatch.setitem(run_entries.BOUNDS, prefix, Bound(3, 10**6))
    monkeypatch.setattr(shared_runs, "_TRIM_EVERY", 1)
    remote = breaker.remote()
    node(url).get_or_compile(key := kc.Key({}), lambda: kc.Entry(key, b"kernel"))
    uploaded()
    for number in range(6):
        job_lists.add_uses(remote, f"job {number}", "sm_90", [job_lists.Use(key.id, 1, time.time())], since=0)
        SharedRun(breaker).finish(ended(report(number)))
        SharedRun(breaker).beat(report(number))
    assert sorted(states(remote)) == [(state, number) for state in ("ended", "running") for number in (3, 4, 5)]
    assert len(remote.list(LIST_PREFIX)) == 3
    assert remote.get(key.id)


@pytest.mark.parametrize("option", [("--max-size", "1"), ("--older-than", "0s")], ids=" ".join)
def test_prune_spares_run_data(breaker, node, uploaded, url, cli, folder, option, monkeypatch):
    remote = breaker.remote()
    node(url).get_or_compile(key := kc.Key({}), lambda: kc.Entry(key, b"kernel"))
    uploaded()
    job_lists.add_uses(remote, "train", "sm_90", [job_lists.Use(key.id, 1, time.time())], since=0)
    SharedRun(breaker).finish(ended(report()))
    SharedRun(breaker).beat(report())
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    assert "Removed 1 entry" in cli("prune", "--remote", *option)
    assert sorted(states(remote)) == [("ended", 1), ("running", 1)]
    assert job_lists.read_list(remote, "train", "sm_90")
