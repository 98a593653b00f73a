"""Run reports and jobs' lists that 0.3.0 stored as memos. `tools/freeze_runs.py` had it write them."""

import shutil
import time

import pytest

import kernelcache as kc
from kernelcache.entries.run_entries import list_key, report_key
from kernelcache.settings.address import parse_address
from kernelcache.storage.remote import job_lists
from kernelcache.storage.remote.backend import open_remote
from tests.released.frozen import copy_of, records_in
from tests.servers import Service

EVENTS = [("gemm", "miss"), ("stamp", "bypass")]


@pytest.fixture
def runs(folder, tmp_path):
    return copy_of("0.3.0", "runs", tmp_path / "runs")


@pytest.fixture(params=["remote", "service"])
def place(request, runs, tmp_path):
    """The folder that holds the records, and the remote's address."""
    if request.param == "remote":
        yield runs / "remote", str(runs / "remote")
    else:
        shutil.copytree(runs / "service", tmp_path / "server/store")
        with Service(tmp_path / "server") as service:
            yield service.store, service.url


def outcomes(report):
    return [(each["name"], each["outcome"]) for each in report["events"]]


def test_a_folders_log_is_read(runs, cli):
    assert outcomes(cli("report", "train", "--dir", runs / "node", "--json")) == EVENTS


def test_a_remotes_report_and_list_are_read_and_stay_as_they_are(place, cli, monkeypatch):
    path, url = place
    before, remote = records_in(path), open_remote(parse_address(url), 30)
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    (summary,) = cli("runs", "--remote", "--json")
    assert outcomes(cli("report", summary["id"], "--remote", "--json")) == EVENTS
    assert [row["name"] for row in cli("ls", "--remote", "--all", "--json")] == ["gemm"]
    (old,) = job_lists.read_lists(remote, "train")
    assert "Pulled 1 entry" in cli("pull", "--job", "train", "--target", old.machine)
    assert sorted(remote.row(each).role for each in remote.list()) == ["job list", "kernel", "report"]
    assert records_in(path) == before

    job_lists.add_uses(remote, "train", old.machine, [job_lists.Use("0" * 64, 1, time.time())], since=0)
    assert job_lists.read_list(remote, "train", old.machine).uses[0].id == "0" * 64


def test_in_a_store_they_are_sound_and_no_memos(runs, cli):
    store = ["--dir", runs / "service", "--json"]
    found = cli("verify", "--recompile", *store)
    assert (found["checked"], found["damaged"], found["not_rebuilt"]) == (3, [], {"it has no recipe": 1})
    assert [row["name"] for row in cli("ls", "--all", *store)] == ["gemm"]


@pytest.mark.parametrize("key", [kc.Key({}), list_key("train", "sm_90")], ids=["a kernel's", "a list's"])
def test_only_a_reports_key_can_have_its_role(key):
    assert kc.Entry(report_key("train", "1"), b"", role="report").role == "report"
    with pytest.raises(kc.ArgumentError, match="role"):
        kc.Entry(key, b"", role="report")
