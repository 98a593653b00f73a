"""A run is listed while it runs, when it is killed, and when it could not start."""

import json
import os
import pwd
import signal
import subprocess
import sys
import time

import pytest

from kernelcache.entries.run_entries import HEARTBEAT_PREFIX
from kernelcache.events import liveness
from kernelcache.events.report import RunReport, Totals
from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import choose_folder
from kernelcache.workflows.run import heartbeat
from tests.cli.jobs import RUN, started
from tests.processes import TIMEOUT, wait_until
from tests.proxy import Proxy
from tests.servers import Service

pytestmark = pytest.mark.usefixtures("folder")

# It compiles a kernel, and ends with its input.
JOB = """
import sys, kernelcache as kc
key = kc.Key({"dtype": sys.argv[1]})
kc.Cache().get_or_compile(key, lambda: kc.Entry(key, b"code", name="gemm"))
sys.stdin.read()
"""
WAITS = {"stdin": subprocess.PIPE}


@pytest.fixture
def remote(tmp_path, monkeypatch):
    (path := tmp_path / "remote").mkdir()
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(path))
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")
    return path


@pytest.fixture
def both(cli, remote):
    """Gives some fields of each run in the folder's log, and then in the remote."""
    return lambda *names: [
        tuple(run[name] for name in names) for where in ([], ["--remote"]) for run in cli("runs", *where, "--json")
    ]


def age(remote, seconds):
    for path in remote.rglob("*.kce"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_a_job_is_running_with_its_cause_and_then_ended(cli, both, remote, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_JOB", "train")
    monkeypatch.setenv("KERNELCACHE_LABELS", "Team=vision, env=prod")
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    monkeypatch.setenv("LOGNAME", "ada")
    with started([*RUN, sys.executable, "-c", JOB, "float32"]) as first:
        assert first.wait(TIMEOUT) == 0
    with started([*RUN, sys.executable, "-c", JOB, "float16"], **WAITS) as run:
        wait_until(lambda: both("state", "status", "misses") == [("running", None, 1), ("ended", 0, 1)] * 2)
        for where in ([], ["--remote"]):
            wait_until(lambda where=where: "float32 -> float16" in str(cli("report", *where, "--json")["events"]))
            assert cli("report", *where, "--json")["state"] == "running"
        run.stdin.close()
        assert run.wait(TIMEOUT) == 0
    assert both("state", "job", "user", "labels") == [("ended", "train", "ada", {"team": "vision", "env": "prod"})] * 4
    assert all("4711" in launch for (launch,) in both("launch"))
    assert list(remote.rglob(f"{HEARTBEAT_PREFIX}*")) == []


def test_a_killed_job_is_lost_at_once_on_its_node_and_after_a_silence_in_the_remote(cli, both, remote):
    with started([*RUN, "cat"], **WAITS) as run:
        wait_until(lambda: both("state") == [("running",)] * 2)
        os.killpg(run.pid, signal.SIGKILL)
        run.wait()
    wait_until(lambda: cli("runs", "--json")[0]["state"] == "lost")
    age(remote, 0)
    assert both("state") == [("lost",), ("running",)]
    age(remote, 120)
    assert both("state", "status") == [("lost", None)] * 2
    assert [cli("report", *where, "--json")["state"] for where in ([], ["--remote"])] == ["lost"] * 2


def test_a_quiet_job_is_heard_again_and_again(cli, remote, monkeypatch):
    monkeypatch.setattr(heartbeat, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(heartbeat, "beat_seconds", lambda _: 0.02)
    # It ends once it has seen three different heartbeats.
    code = f"""
import glob, os, time
seen = set()
while len(seen) < 3:
    seen.update(os.stat(path).st_mtime_ns for path in glob.glob("{remote}/*/*/*/{HEARTBEAT_PREFIX}*"))
    time.sleep(0.01)
"""
    cli("run", "--", "timeout", TIMEOUT, sys.executable, "-S", "-c", code)
    assert [run["state"] for run in cli("runs", "--remote", "--json")] == ["ended"]


def test_a_job_that_could_not_start_is_listed(cli, both):
    cli("run", "--", "no-such-program", status=127)
    assert both("job", "state", "status", "verdict") == [("no-such-program", "ended", 127, "failed")] * 2
    assert "could not start" in cli("report", "--remote", "--json")["failure"]


def test_a_failure_of_require_warm_is_in_every_list_and_in_the_file(cli, both, tmp_path):
    cli("run", "--require-warm", "--report", tmp_path / "r.json", "--", "true", status=1)
    assert both("status", "verdict") == [(0, "failed")] * 2
    written = json.loads((tmp_path / "r.json").read_text())
    assert both("failure") == [(written["failure"],)] * 2
    assert "--require-warm" in written["failure"]


def test_a_recording_that_cannot_be_saved_fails_the_run(cli, tmp_path):
    script = f'"$0" -c "$1" float32 < /dev/null && mkdir {tmp_path}/out.kcb'
    cli("run", "--record", tmp_path / "out.kcb", "--", "sh", "-c", script, sys.executable, JOB, status=1)
    assert "--record fails" in cli("runs", "--json")[0]["failure"]


def test_a_silent_remote_holds_up_neither_the_log_nor_a_signal_and_hears_of_the_run_later(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "3600")
    with Service(tmp_path / "server") as service, Proxy(service.port) as proxy:
        proxy.hang()
        through = os.environ | {"KERNELCACHE_REMOTE": proxy.url(service.url)}
        command = ["sh", "-c", "trap 'echo heard' USR1; echo ready; while :; do sleep 0.05; done"]
        with started([*RUN, *command], env=through) as run:
            assert run.stdout.readline() == b"ready\n"
            wait_until(lambda: [each["seconds"] > 1 for each in cli("runs", "--json")] == [True])
            run.send_signal(signal.SIGUSR1)
            assert run.stdout.readline() == b"heard\n"
            proxy.recover()
            monkeypatch.setenv("KERNELCACHE_REMOTE", service.url)
            wait_until(lambda: [each["state"] for each in cli("runs", "--remote", "--json")] == ["running"])
            run.terminate()
            run.wait(TIMEOUT)
        assert [(each["state"], each["status"]) for each in cli("runs", "--remote", "--json")] == [("ended", -15)]


def test_a_report_that_a_remote_did_not_take_goes_with_the_next_run_and_to_no_other(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")

    def run_with(remote, job, *command):
        monkeypatch.setenv("KERNELCACHE_REMOTE", str(remote))
        cli("run", "--job", job, "--", *command)

    def listed():
        return sorted((run["job"], run["state"]) for run in cli("runs", "--remote", "--json"))

    (mount := tmp_path / "mount").touch()
    run_with(mount / "remote", "in-outage", "true")
    (debt,) = folder.glob("*/owed-reports/*")
    run_with(tmp_path / "other", "elsewhere", "true")
    assert listed() == [("elsewhere", "ended")]
    mount.unlink()
    run_with(mount / "remote", "next", "timeout", TIMEOUT, "sh", "-c", f"while [ -e {debt} ]; do sleep 0.01; done")
    assert listed() == [("in-outage", "ended"), ("next", "ended")]
    assert not list(debt.parent.iterdir())
    # A debt goes when its report leaves the log.
    monkeypatch.setattr("kernelcache.events.run_log.MAX_RUNS", 1)
    for _ in range(2):
        run_with("/dev/null/remote", "again", "true")
    assert len(list(debt.parent.iterdir())) == 1


def test_the_option_names_a_job_before_the_variable_and_a_bad_label_is_named(cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_JOB", "by-variable")
    cli("run", "--job", "by-option", "--", "true")
    assert cli("runs", "--json")[0]["job"] == "by-option"
    monkeypatch.setenv("KERNELCACHE_LABELS", "vision")
    assert "KERNELCACHE_LABELS: 'vision'" in cli("run", "--", "true", status=2)


def test_a_uid_with_no_name_is_a_user_too(cli, monkeypatch):
    for name in ("LOGNAME", "USER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    cli("run", "--", "true")
    assert cli("runs", "--json")[0]["user"] == f"uid {os.getuid()}"


def running(number, **fields):
    blank = RunReport(f"{number:016}", "job", "host", 1000.0 + number, 1.0, None, Totals(), 0, {})
    return blank._replace(**{"state": "running", "updated": time.time()} | fields)


def test_the_log_keeps_a_final_report_and_a_running_one(folder, monkeypatch):
    monkeypatch.setattr("kernelcache.events.run_log.MAX_RUNS", 2)
    log = RunLog(choose_folder(str(folder)))
    log.add(running(0))
    for number in range(1, 5):
        log.add(running(number, state="ended"))
        log.add(running(number))
    assert [(int(run.id), run.state) for run in log.summaries()] == [(4, "ended"), (3, "ended"), (0, "running")]
    assert [int(run.id) for run in log.summaries(since=1004.5)] == [4]
    # Its process lives, but has been stopped.
    log.add(running(0, updated=time.time() - 120))
    assert log.summaries()[-1].state == "lost"
    log.add(running(0))
    assert log.summaries()[-1].state == "running"
    log.add(running(0, state="ended"))


def test_an_old_run_is_heard_from_less_often_and_may_be_silent_for_longer():
    moment, beats = 0.0, 0
    while moment < 7 * 86_400:
        later = moment
        for _ in range(3):
            later += liveness.beat_seconds(later)
        assert liveness.as_of_now(running(0, seconds=moment), time.time() - (later - moment)).state == "running"
        moment, beats = moment + liveness.beat_seconds(moment), beats + 1
    assert beats < 1100


@pytest.mark.parametrize(("status", "state"), [(None, "running"), (0, "ended")])
def test_a_report_file_with_no_state_is_read(cli, tmp_path, status, state):
    fields = running(0, status=status).to_json()
    for name in ("state", "updated", "user", "labels", "launch", "verdict", "failure", "cause", "versions", "spent"):
        del fields[name]
    (tmp_path / "r.json").write_text(json.dumps(fields))
    assert cli("report", tmp_path / "r.json", "--json")["state"] == state
