"""The cause that a run gives for each miss, and for itself, is the one that was planted."""

import itertools
import json
import os
import random
import sys
import time

import pytest

import kernelcache as kc
from kernelcache.entries.record import encode
from kernelcache.entries.run_entries import REMOVALS_PREFIX
from kernelcache.events import spans
from kernelcache.settings.address import parse_address
from kernelcache.storage.remote import removal_log
from kernelcache.storage.remote.backend import open_remote
from kernelcache.support.blob import Blob
from kernelcache.workflows.explaining import history
from tests import servers
from tests.artifacts import key, noise, write_bundle
from tests.remote_fixtures import _as_a_new_process, kind, running, url  # noqa: F401

JOB = """
import json, os, sys, time
import kernelcache as kc

def key_of(name, version="1", target="sm_90", **parts):
    return kc.Key({"kernel": name, "dtype": "float32", "source": "v0"} | parts, target, f"mycc {version}")

def use(name, seconds=0, **inputs):
    with kc.Cache().claim(key_of(name, **inputs), name=name, origin="mylib") as claim:
        if claim.entry is None:
            time.sleep(seconds)
            claim.publish(b"binary")

exec(os.environ["CODE"])
"""


@pytest.fixture
def run(folder, tmp_path, cli, monkeypatch):
    """Runs code as a job, on a node or else on a fresh one. Returns the report, with the `summary` and the `node`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELCACHE_REMOTE_TIMEOUT", "30")
    (tmp_path / "job.py").write_text(JOB)
    numbers = itertools.count()

    def run(code, job="train", node=None, status=0, before=()):
        node = node or f"node-{next(numbers)}"
        monkeypatch.setenv("CODE", code)
        options = "--dir", node, "--job", job, "--report", "report.json"
        summary = cli("run", *options, "--", *before, sys.executable, "job.py", status=status)
        return json.loads((tmp_path / "report.json").read_text()) | {"summary": summary, "node": node}

    return run


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_REMOTE", str(tmp_path / "remote"))
    return str(tmp_path / "remote")


@pytest.fixture
def service(tmp_path, monkeypatch):
    with servers.Service(tmp_path / "service", env={"KERNELCACHE_MAX_SIZE": "300kB"}) as service:
        monkeypatch.setenv("KERNELCACHE_REMOTE", service.url)
        yield service


def misses(report):
    return [event for event in report["events"] if event["outcome"] == "miss"]


def causes(report):
    return [event["cause"] for event in misses(report)]


def flood(service):
    """Has a service evict every kernel."""

    for _ in range(4):
        filler = kc.Entry(key(time.time_ns()), noise(120_000), name="filler")
        servers.connect(service.url).upload(encode(filler), None)


def closed_port():
    return f"http://127.0.0.1:{servers.free_ports(1)[0]}"


@pytest.mark.parametrize("seed", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_in_a_random_history_the_reported_cause_is_the_planted_one(seed, run, service, cli, monkeypatch):
    chance = random.Random(seed)
    values = {"dtype": ["float32", "float16", "float64"], "version": ["1", "2", "3"], "source": ["v0", "v1", "v2"]}
    # The jobs' kernels have the same names, so that one could be taken for another's.
    last = dict.fromkeys("ab")
    shared, lost, used, held = set(), {}, set(), {}
    plans = 2 * [*values, "evict", "prune", "outage", "nothing"]
    for planted in ["nothing", "nothing", *chance.sample(plans, len(plans))]:
        job = next((name for name, inputs in last.items() if inputs is None), None) or chance.choice("ab")
        before = last[job]
        inputs = dict(before or {name: choices[0] for name, choices in values.items()})
        if planted in values:
            inputs[planted] = chance.choice([each for each in values[planted] if each != inputs[planted]])
        elif planted in ("evict", "prune"):
            flood(service) if planted == "evict" else cli("prune", "--remote", "--origin", "mylib")
            lost |= dict.fromkeys(shared, "evicted" if planted == "evict" else "removed")
            shared.clear()
        code = f"[use(name, model={job!r}, **{inputs}) for name in ('gemm', 'norm')]"
        if planted == "outage":
            with monkeypatch.context() as outage:
                outage.setenv("KERNELCACHE_REMOTE", closed_port())
                report = run(code, job)
            assert (causes(report), report["cause"]) == (["outage"] * 2, "the remote was down")
            continue
        report = run(code, job, chance.choice([None, None, *held]) if planted in values else None)
        build, on_node = (job, *inputs.values()), held.setdefault(report["node"], set())
        if build in shared or build in on_node:
            assert (report["verdict"], report["cause"]) == ("warm", "")
        elif build in used:
            assert causes(report) == [lost[build]] * 2
            assert report["cause"].startswith(f"{lost[build]} from the remote")
        elif before is None:
            assert causes(report) == ["first_run"] * 2
        elif planted == "version":
            assert (causes(report), report["cause"]) == (
                ["version"] * 2,
                f"mycc {before[planted]} -> {inputs[planted]}",
            )
        else:
            assert causes(report) == ["changed"] * 2
            if (job, *before.values()) in shared | on_node:
                change = f"{planted} {before[planted]} -> {inputs[planted]}"
                assert [event["reason"].partition(" (against")[0] for event in misses(report)] == [change] * 2
                assert report["cause"].startswith(change)
        shared |= {build} if misses(report) else set()
        last[job] = inputs
        used.add(build), on_node.add(build)


@pytest.mark.parametrize("node", ["same", None])
def test_a_miss_is_compared_with_the_last_run_and_not_the_last_build(node, run, remote, cli):
    for dtype in ("float32", "float16", "float32", "float64"):
        report = run(f"use('gemm', dtype={dtype!r})", node=node)
    assert report["summary"].splitlines()[0] == "kernelcache: cold: dtype float32 -> float64 in gemm"
    (explained,) = cli("why", "--dir", report["node"], "--remote", "-n", 1, "--json")
    assert explained["reason"] == misses(report)[0]["reason"]
    assert explained["differences"] == [{"part": "dtype", "old": "float32", "new": "float64"}]


def test_a_run_that_ended_early_does_not_make_the_rest_new(run):
    run("use('gemm'), use('norm')", node="same"), run("use('gemm')", node="same")
    report = run("use('gemm'), use('norm', version='2'), use('gemm', dtype='int8'), use('other')", node="same")
    assert causes(report) == ["version", "new", "new"]
    assert misses(report)[1]["reason"].startswith("it is a new variant: dtype float32 -> int8")
    assert report["versions"] == {"mycc": "1, 2"}


def test_another_jobs_kernel_is_no_cause(run, remote):
    run("use('gemm')", "theirs", "same")
    report = run("use('gemm', dtype='float16')", "ours", "same")
    assert (causes(report), misses(report)[0]["against"]) == (["first_run"], "")


def test_one_name_is_two_jobs_for_two_teams_or_two_users(run, remote, monkeypatch):
    def run_as(user, labels, dtype):
        monkeypatch.setenv("LOGNAME", user), monkeypatch.setenv("KERNELCACHE_LABELS", labels)
        return run(f"use('gemm', dtype={dtype!r})")["cause"]

    first = run_as("ci", "team=speech", "float32")
    assert run_as("ci", "team=vision", "int8") == run_as("student", "", "int16") == first
    assert run_as("intern", "team=Speech,commit=1", "float64") == "dtype float32 -> float64 in gemm"
    assert run_as("ci", "team=vision,commit=2", "int32") == "dtype int8 -> int32 in gemm"


def test_the_nodes_of_a_launch_are_compared_with_the_last_launch_and_not_with_each_other(run, remote, monkeypatch):
    machine = os.uname()

    def launch(number, tiles):
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        for stage in "ab":
            monkeypatch.setattr(os, "uname", lambda host=stage: os.uname_result([machine[0], host, *machine[2:]]))
            yield run(f"use('gemm', stage={stage!r}, tiles={tiles!r})")

    assert [causes(each) for each in launch(1, "64")] == [["first_run"]] * 2
    assert [each["cause"] for each in launch(2, "128")] == ["tiles 64 -> 128 in gemm"] * 2


def test_a_job_that_was_only_pushed_is_compared_with_that(run, remote, cli):
    kc.Cache().insert(kc.Entry(kc.Key({"kernel": "gemm"}, "sm_90", "mycc 0"), b"", name="gemm", origin="mylib"))
    cli("push", "--job", "train")
    assert run("use('gemm')")["cause"] == "mycc 0 -> 1"


def test_a_removed_entry_is_not_new_though_no_recent_run_used_it(run, cli, monkeypatch):
    monkeypatch.setattr(history, "_LAUNCHES", 1)
    run("use('gemm'), use('rare')", node="same"), run("use('gemm')", node="same")
    cli("prune", "--dir", "same", "--name", "rare")
    assert causes(run("use('gemm'), use('rare')", node="same")) == ["removed"]


def test_a_fault_in_finding_causes_costs_neither_the_report_nor_the_status(run, monkeypatch):
    monkeypatch.setattr(history.History, "usages", None)
    report = run("use('gemm')")
    assert (report["state"], causes(report)) == ("ended", ["unknown"])


def test_a_secret_is_hidden_on_both_sides_of_a_change(run, monkeypatch):
    for token in ("first-secret", "second-secret"):
        monkeypatch.setenv("HF_TOKEN", token)
        report = run("use('gemm', options='-DK=' + os.environ['HF_TOKEN'])", node="same")
    assert (causes(report), "secret" in json.dumps(report)) == (["changed"], False)


@pytest.mark.parametrize("options", ["'x' * 180 + '=' + token + changed", "changed + token + ' x' * 200"])
def test_no_piece_of_a_secret_shows_where_a_long_line_is_cut(run, monkeypatch, options):
    monkeypatch.setenv("HF_TOKEN", "Qz" * 120)
    for changed in (" -O2 ", " -O3 "):
        report = run(
            f"token, changed = os.environ['HF_TOKEN'], {changed!r}; use('gemm', options={options})", node="same"
        )
    assert (causes(report), "QzQ" in json.dumps(report)) == (["changed"], False)


def test_why_works_on_a_machine_that_has_compiled_nothing(run, remote, cli):
    run("use('gemm (forward)')")
    (miss,) = misses(run("use('gemm (forward)', dtype='int8')"))
    for which in ([], ["gemm"], [miss["id"][:8]]):
        explained = cli("why", *which, "--remote", "--json")[0]
        assert (explained["reason"], explained["differences"][0]["new"]) == (miss["reason"], "int8")


def test_another_gpu_is_the_cause_only_on_the_jobs_first_run_there(run, remote):
    run("use('gemm')")
    assert run("use('gemm', target='sm_80')")["cause"] == "target sm_90 -> sm_80"
    assert run("use('gemm', dtype='int8')")["cause"] == "dtype float32 -> int8 in gemm"


def test_every_kind_of_remote_remembers_which_command_removed_an_entry(run, url, cli, monkeypatch):  # noqa: F811
    monkeypatch.setenv("KERNELCACHE_REMOTE", url)
    code = "use('gemm'), use('norm')"
    gemm = run(code)["events"][0]["id"]
    cli("rm", "--remote", gemm), cli("prune", "--remote", "--name", "norm")
    first, second = misses(run(code))
    assert "by `kernelcache rm` on" in first["reason"]
    assert "by `kernelcache prune` on" in second["reason"]


def test_an_entry_that_went_with_no_record_is_not_blamed_on_an_earlier_prune(run, remote, cli):
    run("use('gemm')"), cli("prune", "--remote", "--name", "gemm")
    servers.connect(remote).remove([run("use('gemm')")["events"][0]["id"]])
    assert causes(run("use('gemm')")) == ["gone"]


def test_the_log_of_removals_is_bounded_and_a_damaged_one_is_replaced(remote, monkeypatch):
    monkeypatch.setattr(removal_log, "MAX_IDS", 5)
    client, ids = open_remote(parse_address(remote), 10), [key(number).id for number in range(8)]
    removal_log.note(client, ids[:1], by="a test")
    client.put(client.list(REMOVALS_PREFIX)[0].id, Blob(b"damaged"), replace=True)
    for entry_id in ids:
        removal_log.note(client, [entry_id], by="a test")
    assert set(removal_log.find(client, ids, time.time())) == set(ids[3:])


def test_a_bundle_stands_for_the_past_of_a_job_that_has_none(run, tmp_path, monkeypatch):
    built = kc.Key({"kernel": "gemm", "dtype": "float32", "source": "v0"}, "sm_90", "mycc 1")
    write_bundle(tmp_path / "ci.kcb", [kc.Entry(built, b"", name="gemm", origin="mylib")])
    monkeypatch.setenv("KERNELCACHE_BUNDLES", str(tmp_path / "ci.kcb"))
    first, second = misses(run("use('gemm', version='2'), use('norm')"))
    assert (first["reason"][:11], second["reason"]) == ("mycc 1 -> 2", "it is not in ci.kcb")
    (tmp_path / "ci.kcb").unlink()
    assert causes(run("use('gemm')")) == ["outage"]


def test_a_strict_miss_has_the_same_cause(run, remote, monkeypatch):
    run("use('gemm')"), run("use('gemm', dtype='int8', source='v9')", "theirs")
    monkeypatch.setenv("KERNELCACHE_STRICT", "1")
    (miss,) = misses(run("use('gemm', dtype='int8', source='v8')", status=1))
    assert miss["reason"].startswith("strict mode forbids compiling it: dtype float32 -> int8; source v0 -> v8")


def test_a_node_with_no_compiler_is_told_so(run):
    code = "import numpy; kc.jit(lambda x: x + 1)(numpy.ones(3))"
    report = run(code, status=1, before=("env", "-u", "CC", "PATH=/nowhere"))
    assert (causes(report), report["cause"]) == (["no_compiler"], "no compiler")
    assert "there is no C compiler" in misses(report)[0]["reason"]


def test_a_failed_compile_names_its_own_exception_and_no_other(run):
    code = """
try:
    kc.Cache().get_or_compile(key_of("a"), lambda: int("x"))
except ValueError:
    kc.Cache().claim(key_of("b")).release()
"""
    first, second = misses(run(code))
    assert first["reason"] == "its compile failed with ValueError"
    assert second["reason"] == "its compile failed or was given up"


def test_the_kernels_of_a_new_graph_are_told_under_it(run):
    code = """
with kc.Cache().find(kc.Query(key_of("graph"), "graph", "mylib", includes=["mylib"])).acquire() as graph:
    use("inside")
    if not (worker := os.fork()):
        use("by a worker"), os._exit(0)
    os.waitpid(worker, 0)
    graph.publish(b"")
use("after")
"""
    report = run(code)
    ids = {event["name"]: event["id"] for event in report["events"]}
    roots = {event["name"]: event["root"] for event in report["events"]}
    assert roots == {"inside": ids["graph"], "by a worker": ids["graph"], "graph": "", "after": ""}
    assert "for 2 kernels" in report["summary"]
    assert "inside" not in report["summary"]


def test_the_kernels_of_a_graph_that_is_not_finished_are_no_cause(run):
    code = "graph = kc.Cache().find(kc.Query(key_of('graph'), 'graph', 'mylib', includes=['mylib'])).acquire()"
    report = run(f"{code}; use('inside'); os._exit(0)")
    assert (causes(report), report["cause"]) == (["unfinished"] * 2, "graph had not finished compiling")


def test_why_does_not_take_a_hit_from_the_remote_for_a_miss(run, remote, cli):
    run("use('gemm')")
    node = run("use('gemm'), use('norm')")["node"]
    assert [each["name"] for each in cli("why", "--dir", node, "--json")] == ["norm"]


def test_a_prefetch_is_neither_a_use_nor_a_hit_until_the_job_takes_it(run, service):
    def last_uses():
        return {row["name"]: row["last_used"] for row in json.loads(service.request("GET", "/v2/entries")[1])}

    run("use('kept'), use('dropped')")
    before = last_uses()
    wait = "import glob\nwhile len(glob.glob(os.environ['KERNELCACHE_DIR'] + '/*/prefetched/*-*')) < 2:"
    assert run(f"{wait} time.sleep(0.01)\nuse('kept')")["hits"] == 1
    assert last_uses()["dropped"] == before["dropped"]
    assert "\nkernelcache_disk_hits_total 1.0\n" in service.request("GET", "/metrics")[1].decode()


TWO_RANKS = """
other = os.fork()
use("gemm", seconds=0.5)
os.waitpid(other, 0) if other else os._exit(0)
"""


def test_ranks_that_wait_for_each_other_save_nothing_and_warm_ranks_save_it_once(run):
    cold, warm = run(TWO_RANKS, node="same"), run(TWO_RANKS, node="same")
    assert (cold["hits"], cold["misses"], cold["saved_seconds"]) == (1, 1, 0)
    assert cold["spent"]["compiling"] >= 0.5
    assert warm["hits"] == 2
    assert warm["saved_seconds"] == pytest.approx(max(cold["compile_seconds"] - warm["spent"]["loading"], 0), abs=1e-3)
    assert warm["summary"].splitlines()[0] == "kernelcache: warm"
    assert "loading" in warm["summary"]


def test_kernels_that_were_compiled_side_by_side_save_their_wall_time(run):
    code = """
claims = [kc.Cache().claim(key_of(name), name=name) for name in "abcd"]
[claim.publish(kc.Entry(claim.query.key, b"", created=1e9, compile_seconds=100)) for claim in claims]
"""
    run(code, node="same")
    assert 50 < run(code, node="same")["saved_seconds"] <= 100


def test_no_moment_is_counted_as_two_kinds_of_work():
    work = {
        spans.TRACING: [(0, 10), (1, 11)],
        spans.COMPILING_A_GRAPH: [(2, 8)],
        spans.TUNING: [(4, 7)],
        spans.COMPILING: [(5, 6)],
        spans.LOADING: [(3, 3.5), (9, 10)],
    }
    assert spans.seconds_by_work(work) == {"compiling": 4, "tuning": 2, "loading": 1, "tracing": 4}
