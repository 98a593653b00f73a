"""`kernelcache runs`: its filters, its table, and the nodes of one job."""

from contextlib import nullcontext
from functools import partial

import pytest

from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import choose_folder
from kernelcache.workflows.launches import launches_of, previous_run
from tests.server.pages import add_reports, event, report
from tests.servers import Service

VISION, SPEECH = {"team": "vision", "env": "prod"}, {"team": "Speech", "env": "prod"}
CAUSE = "torch 2.13.0+cu130 -> 2.14.0+cu130, and the graph of forward has changed"
HIT, MISS = event("gemm", "hit"), event("gemm")


@pytest.fixture(params=["local", "remote"])
def kept(request, folder, tmp_path, cli):
    """Keeps reports in the cache folder or in a service, and returns `kernelcache runs` for that place."""

    with Service(tmp_path / "server") if request.param == "remote" else nullcontext() as service:

        def keep(*reports):
            if service:
                add_reports(service, *reversed(reports))
                return partial(cli, "runs", "--remote", service.url)
            for each in reports:
                RunLog(choose_folder(str(folder))).add(each)
            return partial(cli, "runs")

        yield keep


def test_each_filter_searches_all_runs_and_the_limit_comes_after_it(kept):
    runs = kept(
        *(report("noise", HIT, days_ago=number / 100) for number in range(25)),
        report("train.py", MISS, days_ago=1, labels=VISION, user="ci", cause=CAUSE),
        report("ddp.py", HIT, days_ago=2, labels=SPEECH, host="gpu-12"),
        report("sweep[3]", MISS, days_ago=3, labels=SPEECH | {"env": "dev"}),
        report("sweep[3] again", HIT, days_ago=4),
        report("long", HIT, days_ago=9, seconds=3 * 86_400),
        report("pretrain", MISS, days_ago=10, labels=VISION),
    )

    def jobs(*words):
        return [each["job"] for each in runs("--json", *words)]

    assert jobs() == ["noise"] * 20
    assert jobs("--since", "7d")[24:] == ["noise", "train.py", "ddp.py", "sweep[3]", "sweep[3] again", "long"]
    for words, expected in {
        ("--cold",): ["train.py", "sweep[3]", "pretrain"],
        ("--cold", "-n", 2): ["train.py", "sweep[3]"],
        ("--cold", "--since", " 1 Week "): ["train.py", "sweep[3]"],
        ("--job", "dd*"): ["ddp.py"],
        ("--job", "Train"): ["train.py", "pretrain"],
        ("--job", "train*", "--job", "ddp.py"): ["train.py", "ddp.py"],
        ("--job", "sweep[3]"): ["sweep[3]"],
        ("--job", "sweep[3]", "--since", "1d"): [],
        ("--label", "team=vision"): ["train.py", "pretrain"],
        ("--label", "' TEAM = speech '\r"): ["ddp.py", "sweep[3]"],
        ("--label", "team=speech,env=prod"): ["ddp.py"],
        ("--label", "team=speech", "--label", "team=vision", "--label", "env=prod"): ["train.py", "ddp.py", "pretrain"],
        ("--label", "team=*", "--cold", "--since", "7d"): ["train.py", "sweep[3]"],
        ("--user", "ci"): ["train.py"],
        ("--host", "gpu-1?"): ["ddp.py"],
    }.items():
        assert jobs(*words) == expected, words


def test_a_bad_filter_is_refused(folder, cli):
    for option, text, cause in (
        ("--label", "vision", "team=vision"),
        ("--label", "team=", "no value"),
        ("--since", "7", "not an age"),
        ("--user", "", "empty"),
    ):
        assert cause in cli("runs", option, text, status=2)


def test_the_nodes_of_a_job_share_a_line_that_tells_of_the_worst(kept):
    nodes = [report("ddp.py", HIT, host=f"gpu-{number}", launch="slurm 7") for number in range(62)]
    lost = report("ddp.py", HIT, host="gpu-62", launch="slurm 7", state="lost", status=None)
    cold = report("ddp.py", MISS, host="gpu-63", launch="slurm 7", cause="it has no compiler")
    others = [report("eval.py", HIT, days_ago=1, launch=launch) for launch in ("slurm 7", "", "")]
    runs = kept(*nodes, lost, cold, *others)
    _, first, *rest = runs().splitlines()
    assert first.startswith(lost.id[:8])
    for text in ("64 nodes", "lost 1/64", "cold 1/64", "it has no compiler"):
        assert text in first
    assert " ok" not in first
    assert len(rest) == 3
    assert runs("--cold").split("\n")[1].split() == runs("-n", 1).split("\n")[1].split() == first.split()
    assert len(runs("--nodes", "-n", 100).splitlines()) == 1 + 67
    assert len(runs("--json", "-n", 100)) == 67
    assert [each["host"] for each in runs("--json", "--cold")] == ["gpu-63"]


@pytest.mark.parametrize("width", [80, 120, 200])
def test_the_cause_is_whole_in_a_terminal(folder, cli, monkeypatch, width):
    facts = {"host": "ip-10-120-33-7.eu-west-1.compute.internal", "user": "ci-runner", "labels": VISION, "cause": CAUSE}
    failed = report("finetune_llama_70b.py", MISS, days_ago=12, failure="--require-warm: 1 miss", **facts)
    nodes = [report("ddp.py", MISS, launch="ray 1", **facts | {"host": str(number)}) for number in range(12)]
    nodes[0] = nodes[0]._replace(status=-9)
    nodes[1] = report("ddp.py", HIT, launch="ray 1", state="lost", status=None)
    for each in (failed, *nodes):
        RunLog(choose_folder(str(folder))).add(each)
    monkeypatch.setenv("COLUMNS", str(width))
    table = cli("runs")
    assert max(map(len, table.splitlines())) <= width
    words = " ".join(table.split())
    assert words.count(CAUSE) == words.count("team=vision,env=prod") == 2
    for text in ("ended exit 0 failed", "--require-warm: 1 miss", "lost 1/12 signal 9 1/12 cold 11/12", "ci-"):
        assert text in words


def test_report_gives_the_facts_of_a_run(folder, cli):
    facts = {"user": "ci", "labels": VISION, "launch": "slurm 7", "versions": {"torch": "2.14"}}
    RunLog(choose_folder(str(folder))).add(report("train.py", MISS, failure="--require-warm: 1 miss", **facts))
    shown = dict(line.split(None, 1) for line in cli("report", "train.py").partition("\n\n")[0].splitlines())
    assert [shown[name] for name in facts] == ["ci", "team=vision,env=prod", "slurm 7", "torch 2.14"]
    assert (shown["state"], shown["status"], shown["verdict"]) == ("ended", "exit 0", "failed: --require-warm: 1 miss")
    assert "no run in" in cli("report", "train", status=1)


def test_the_previous_run_is_of_the_launch_before():
    def node(launch, host, days_ago, *events, job="ddp.py"):
        return report(job, *events, launch=launch, host=host, days_ago=days_ago)

    runs = [
        node("slurm 3", "a", 0, HIT),
        late := node("slurm 2", "a", 1.0, HIT),
        early := node("slurm 2", "b", 1.001, HIT),
        node("slurm 9", "a", 1.5, HIT, job="other.py"),
        same_host := node("slurm 1", "a", 2, HIT),
        busiest := node("slurm 1", "c", 2, HIT, MISS),
    ]
    assert [previous_run(each, launches_of(runs)) for each in (late, early, busiest)] == [same_host, busiest, None]


def test_a_launchs_name_that_recurs_makes_another_launch():
    starts = [("a", 0), ("b", 100), ("a", 170), ("b", 171), ("c", 5000)]
    runs = [report("ddp.py", host=host, started=started, launch="torchrun a:29500") for host, started in starts]
    assert [launch.runs for launch in launches_of(runs)] == [runs[4:], runs[2:4], runs[:2]]
