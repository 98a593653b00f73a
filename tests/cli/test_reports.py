"""The reports of `run`, and the commands that show them later."""

import html
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from kernelcache.events import journal_reader, run_log
from kernelcache.events.report import ReportedEvent, RunReport, Totals
from kernelcache.settings.folder import choose_folder
from kernelcache.workflows.run.job_names import job_name
from tests.processes import TIMEOUT, wait_until

HOSTILE = '</pre><b>[x](y)`"\n::error::\x1b[2J\u202e'
PRELUDE = """
import os, sys, time
import kernelcache as kc

def use(name, origin="mylib", seconds=0, **parts):
    key = kc.Key({"kernel": name, "dtype": "float32"} | parts, "sm_90", "mycc 1")
    with kc.Cache().claim(key, name=name, origin=origin) as claim:
        if claim.entry is None:
            time.sleep(seconds)
            claim.publish(b"binary")
"""


@pytest.fixture
def job(folder, tmp_path, monkeypatch):
    """Writes train.py, and returns the words that end a `run` of it."""
    monkeypatch.chdir(tmp_path)

    def write(code):
        (tmp_path / "train.py").write_text(PRELUDE + code)
        return "--", sys.executable, "train.py"

    return write


def report_in(path):
    with open(path) as file:
        return json.load(file)


def test_a_run_ends_with_its_origins_its_costliest_misses_and_the_total(job, cli):
    cli("run", *job("use('gemm'), use('same')"))
    code = "use('gemm', seconds=0.2, dtype='float16'), use('same'), [use(f'k{n}', 'other') for n in range(6)]"
    headline, *lines = cli("run", "--report", "out/r.json", *job(code)).splitlines()
    assert headline.startswith("kernelcache: cold: ")
    report = report_in("out/r.json")
    assert [line.split()[1:5] for line in lines[1:3]] == [["mylib", "1", "1", "0"], ["other", "0", "6", "0"]]
    assert "sums over kernels, not wall time" in lines[3]
    assert "compiling" in lines[4]
    misses = sorted((each for each in report["events"] if each["outcome"] == "miss"), key=lambda each: -each["seconds"])
    assert [line.split()[2] for line in lines[5:10]] == [each["name"] for each in misses[:5]]
    assert re.search(r"missed: gemm \(mylib, sm_90, \w{8}, .*s\): dtype float32 -> float16", "\n".join(lines))
    assert "missed: 2 more" in lines[-2]
    assert lines[-1].startswith("kernelcache: 1 hit, 7 misses, ")
    assert [report[name] for name in ("hits", "misses", "bypassed", "not_covered")] == [1, 7, 0, []]
    assert [(each["name"], each["outcome"], each["tier"]) for each in report["events"][:2]] == [
        ("gemm", "miss", ""),
        ("same", "hit", "disk"),
    ]
    assert cli("report", "--json") == cli("report", "out/r.json", "--json") == report


def test_require_warm_lets_the_job_finish_and_lists_everything(job, cli):
    command = job("[use(f'k{n}') for n in range(8)]; open('done', 'w')")
    assert cli("run", "--require-warm", *command, status=1).count("missed: k") == 8
    assert os.path.exists("done")
    assert "8 hits, 0 misses" in cli("run", "--require-warm", *command)
    assert "1 bypassed" in cli("run", "--require-warm", *job("use('k0'), kc.Cache().bypass('why')"), status=1)
    assert "asked the cache for nothing" in cli("run", "--require-warm", "--", "true", status=1)
    cli("run", "--require-warm", "--", "sh", "-c", "exit 7", status=7)


@pytest.mark.parametrize(
    "change",
    [
        "os.environ.clear()",
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))",
        "os.closerange(3, 100); mine = [open(sys.argv[0] + '.mine', 'w') for _ in range(20)]",
    ],
)
def test_a_compile_is_reported_whatever_the_job_has_done_to_its_process(change, job, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = f"cache = kc.Cache(disable=True); cache.bypass('why')\n{change}\ncache.get_or_compile(kc.Key({{}}), bytes)"
    assert "1 miss, 1 bypassed" in cli("run", *job(code))
    assert not any(path.read_text() for path in tmp_path.glob("*.mine"))


def test_what_is_retraced_is_named_and_fails_neither_require_warm_nor_strict_mode(job, cli, monkeypatch):
    late = "kc.Cache().claim(kc.Key({}), name='late', origin='mylib').retrace('a collective ran')"
    printed = cli("run", "--require-warm", *job(late))
    assert "retraced: late (mylib): a collective ran" in printed
    assert "nothing went through" not in printed
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    early = "kc.Adapter('mylib').retrace('early', kc.Uncacheable('a custom op', kc.Cause.UNSUPPORTED))"
    assert "0 hits, 0 misses, 1 retraced" in cli("run", "--require-warm", *job(early))
    report = cli("report", "--json")
    assert [report[name] for name in ("hits", "misses", "bypassed", "retraced")] == [0, 0, 0, 1]
    assert [(each["name"], each["outcome"], each["reason"], each["cause"]) for each in report["events"]] == [
        ("early", "retraced", "a custom op", "unsupported")
    ]
    assert "RETRACED" in cli("runs")
    stats = cli("stats", "--by", "origin", "--json")
    assert stats["retraced"] == stats["by_origin"][0]["retraced"] == 2


def test_a_report_is_written_when_the_job_is_killed_in_a_compile(job):
    code = "use('first'); claim = kc.Cache().claim(kc.Key({}), name='second'); os.kill(os.getpid(), 9)"
    done = subprocess.run([sys.executable, "-m", "kernelcache", "run", "--report", "r.json", *job(code)])
    report = report_in("r.json")
    assert done.returncode == report["status"] == -9
    assert [(each["name"], each["outcome"]) for each in report["events"]] == [("first", "miss"), ("second", "miss")]
    assert report["events"][1]["reason"] == "its compile had not finished"


def test_a_report_is_there_when_run_is_killed_with_its_job(job):
    command = [sys.executable, "-m", "kernelcache", "run", "--report", "r.json", *job("use('first'); time.sleep(999)")]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            wait_until(lambda: os.path.exists("r.json") and report_in("r.json")["misses"])
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(TIMEOUT)
    assert (report_in("r.json")["status"], report_in("r.json")["events"][0]["name"]) == (None, "first")


COUNTS_ITS_JOURNALS_LINES = """
from kernelcache.events import journal_format
with open(f"{os.environ['_KERNELCACHE_RUNS']}/{journal_format.FILE}") as written, open("lines", "w") as count:
    print(sum(line.startswith("{") for line in written), file=count)
"""


def test_hot_calls_add_nothing_to_the_journal_and_repeats_add_little_and_are_all_counted(job, cli):
    code = """
cache, key = kc.Cache(), kc.Key({})
for _ in range(20_000):
    cache.get_or_compile(key, lambda: b""), cache.bypass("why", name="often")
"""
    assert "0 hits, 1 miss, 20,000 bypassed" in cli("run", *job(code + COUNTS_ITS_JOURNALS_LINES))
    assert [each["times"] for each in cli("report", "--json")["events"]] == [1, 20_000]
    assert report_in("lines") < 1000


def test_repeats_and_faults_are_counted_though_the_job_ends_with_no_exit_handlers(job, cli):
    code = """
cache = kc.Cache(bundles="absent.kcb")
[cache.bypass("why") for _ in range(50)], cache.get(kc.Key({})), os._exit(0)
"""
    assert "0 hits, 1 miss, 50 bypassed, 1 error" in cli("run", *job(code))


@pytest.mark.parametrize("limit", ["_MAX_BYTES = 2000", "_MAX_LINES = 10"])
def test_past_the_journals_limits_the_totals_go_on(job, cli, limit):
    command = job(f"from kernelcache.events import journal\njournal.{limit}\n[use(f'k{{n}}') for n in range(30)]")
    assert "0 hits, 30 misses" in cli("run", *command)
    report = cli("report", "--json")
    assert len(report["events"]) + report["events_left_out"] == 30 > len(report["events"]) > 0
    assert "30 hits, 0 misses" in cli("run", "--require-warm", *command)


def test_require_warm_fails_if_there_was_no_room_to_note_a_miss(job, cli, monkeypatch):
    cli("run", *job("use('k')"))
    monkeypatch.setattr("kernelcache.workflows.run.command.is_full", lambda _: True)
    assert "may not have been noted" in cli("run", "--require-warm", *job("use('k')"), status=1)


@pytest.mark.parametrize(
    "damage",
    [{"hits": "1"}, {"hits": -1}, {"seconds": float("nan")}, {"job": None}, {"events": [{}]}, {"events": 1}]
    + [{"verify": {"same": 1}}, {"not_covered_because": {"numba": 1}}, {"status": 1.5}, {"outcome": "other"}],
    ids=str,
)
def test_a_file_with_a_wrong_field_is_no_report(tmp_path, cli, damage):
    event = ReportedEvent("k", "", damage.get("outcome", "hit"), "", 0.0, "", "", "", None)
    report = RunReport("1", "job", "host", 1.0, 1.0, -9, Totals(), 0, {}, (event,)).to_json()
    (path := tmp_path / "r.json").write_text(json.dumps(report | damage))
    assert "is not a run's report" in cli("report", path, status=1)


def test_a_long_compile_is_named_once(job, cli, monkeypatch, caplog):
    monkeypatch.setattr(journal_reader, "ANNOUNCE_SECONDS", 0)
    monkeypatch.setattr(caplog.handler, "filters", [lambda _: open("announced", "w").close() or True])
    code = """
with kc.Cache().claim(kc.Key({}), name="slow_gemm", origin="mylib"):
    while not os.path.exists("announced"):
        time.sleep(0.01)
    time.sleep(0.5)
"""
    cli("run", *job(code))
    assert caplog.text.count("still compiling slow_gemm (mylib)") == 1


def test_runs_and_report_show_earlier_runs(job, cli, monkeypatch):
    assert "there are no runs" in cli("report", status=1)
    monkeypatch.setenv("RANK", "3")
    cli("run", *job("use('gemm')"))
    cli("run", "--job", " nightly ", *job("use('gemm'); sys.exit(4)"), status=4)
    later, earlier = cli("runs", "--json")
    assert [(each["job"], each["status"], each["hits"]) for each in (later, earlier)] == [
        ("nightly", 4, 1),
        ("train.py", 0, 0),
    ]
    assert later["host"] == os.uname().nodename
    assert cli("runs", "--job", "train.py", "--json") == [earlier]
    assert cli("runs").splitlines()[1].split()[:3] == [later["id"][:8], "nightly", later["host"]]
    assert re.search(r"\nhit +\w{8} +gemm +mylib +sm_90 +disk +3 ", cli("report"))
    assert cli("report", earlier["id"][:8].upper()) == cli("report", "train.py")
    assert "no run in" in cli("report", "absent", status=1)


def test_a_report_goes_to_the_remote_unless_that_is_read_only(job, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "remote"))
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")
    cli("run", "--dir", "one", *job("use('gemm')"))
    # This node has no earlier entry of its own to compare with.
    assert "dtype float32 -> float16" in cli("run", "--dir", "two", *job("use('gemm', dtype='float16')"))
    monkeypatch.setenv("KERNELCACHE_REMOTE_READ_ONLY", "1")
    cli("run", "--dir", "three", "--", "true")
    later, earlier = cli("runs", "--remote", "--json")
    assert cli("runs", "--json") == []
    assert "float16" in cli("report", "--remote", "--json")["events"][0]["reason"]
    assert cli("report", "train.py", "--remote", "--json")["id"] == later["id"]
    assert cli("report", earlier["id"][:8], "--remote", "--json")["id"] == earlier["id"]
    assert [row["name"] for row in cli("ls", "--remote", "--json")] == ["gemm", "gemm"]


def test_a_report_holds_no_argument_and_no_variable(job, cli, folder, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "from-the-environment")
    code = (
        "use('k'), kc.Cache().bypass(f'k.cu has {sys.argv[2]}, __TIME__ and {os.getenv(\"API_TOKEN\")}', name='k.cu')"
    )
    cli("run", "--report", "r.json", *job(code), "--password", "from-an-argument", "-DAT=__TIME__", "k.cu")
    assert report_in("r.json")["events"][1]["reason"] == "k.cu has ***, __TIME__ and ***"
    assert [path for path in folder.rglob("*") if path.is_file() and b"from-" in path.read_bytes()] == []


def test_markup_and_escapes_stay_text(job, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := tmp_path / "summary.md"))
    code = f"use({HOSTILE!r}, {HOSTILE!r}), kc.Cache().bypass({HOSTILE!r}, name={HOSTILE!r})"
    printed = [cli("run", "--job", HOSTILE, *job(code)), cli("runs"), cli("report"), cli("stats"), cli("why")]
    for text in (*printed, html.unescape(summary.read_text())):
        assert '</pre><b>[x](y)`"\\n::error::\\x1b[2J\\u202e' in text
        assert not re.search("\x1b|\u202e|^::", text, re.MULTILINE)
    assert re.findall(r"<[^>]*>|[`\[]", summary.read_text()) == ["<pre>", "</pre>"]
    assert cli("report", "--json")["events"][0]["name"] == HOSTILE


def test_the_log_is_bounded_and_a_damaged_report_is_passed_over(folder, cli, monkeypatch):
    monkeypatch.setattr(run_log, "MAX_RUNS", 3)
    for number in range(5):
        report = RunReport(f"{number:016}", "job", "host", 1000.0 + number, 1.0, 0, Totals(), 0, {})
        run_log.RunLog(choose_folder(str(folder))).add(report)
    assert [each["started"] for each in cli("runs", "--json")] == [1004, 1003, 1002]
    max(folder.glob("*/runs/*")).write_text("[")
    assert [each["started"] for each in cli("runs", "--json", "-n", "1")] == [1003]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -u ./train.py --token x", "train.py"),
        ("torchrun --nproc-per-node 8 train.py", "train.py"),
        ("python -m torch.distributed.run train.py", "train.py"),
        ("python -m lab.train secret", "lab.train"),
        ("python -c secret.py", "python"),
        ("/usr/bin/make secret", "make"),
    ],
)
def test_a_job_is_named_after_its_script(job, command, name):
    job("")
    assert job_name(command.split()) == name


def test_a_miss_keeps_what_explains_it_and_hides_what_is_named_as_a_secret(job, cli, monkeypatch):
    command = job("use('k', dtype=sys.argv[2], options=f'-DAPI_KEY={os.getpid()} -DN=' + os.environ['HF_TOKEN'])")
    for dtype in ("float32", "float16"):
        monkeypatch.setenv("HF_TOKEN", f"hunter-{dtype}-2")
        printed = cli("run", *command, "--dtype", dtype)
    assert "dtype float32 -> float16" in printed
    assert "-DAPI_KEY=*** -DN=*** (against" in printed


def test_a_bypass_keeps_the_name_of_the_option_that_caused_it(job, cli):
    command = job("kc.Cache().bypass(sys.argv[1] + ' and -Wp,-DA=hunter2,-MD write files')")
    assert "-save-temps and -Wp,-DA=*** write files" in cli("run", *command, "-save-temps")


def test_a_job_that_outgrows_the_store_is_told_so(job, cli, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "100kB")
    code = (
        "[kc.Cache().get_or_compile(key := kc.Key({'n': n}), lambda: kc.Entry(key, os.urandom(40_000), name=f'k{n}'))"
    )
    for _ in range(2):
        cli("run", *job(code + " for n in '01234']"))
    assert ["it was evicted" in each["reason"] for each in cli("report", "--json")["events"]] == [True] * 5
    assert "outgrow KERNELCACHE_MAX_SIZE" in cli("why", "k0", status=1)


def test_a_report_replaces_only_a_report_and_says_that_a_job_never_started(job, cli):
    assert "is not a report" in cli("run", "--report", "train.py", *job(""), status=1)
    for _ in range(2):
        cli("run", "--report", "out.txt", "--", "no-such-command", status=127)
    assert cli("report", "out.txt", "--json")["status"] == 127


def test_a_report_can_share_a_file_with_the_summary(job):
    command = [sys.executable, "-m", "kernelcache", "run", "--report", "/dev/stdout", "true"]
    with open("log", "w+") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)
        log.seek(0)
        assert json.loads(log.read().partition("kernelcache:")[0])["status"] == 0
