"""The page's answer to "whose jobs were cold, and why?", in Chromium."""

import subprocess
import sys
from urllib.parse import urlencode

import pytest

import kernelcache as kc
from tests.artifacts import entry, key
from tests.integrations.launcher.projects import LAUNCHER, compiler
from tests.server.pages import add_reports, event, fits_a_phone, follow, names, report

pytestmark = pytest.mark.slow

HIT, MISS = event("gemm", "hit"), event("gemm")
VISION, SPEECH = {"team": "vision", "env": "prod"}, {"team": "speech"}


def jobs(page):
    return page.locator("#run-list a.job").all_inner_texts()


def rows(page, table):
    return [" ".join(text.split()) for text in page.locator(f"{table} tbody tr").all_inner_texts()]


def test_one_screen_says_which_teams_were_cold_this_week_and_why(page, service, cli):
    upgrade = {"cause": "torch 2.13 -> 2.14", "labels": VISION}
    add_reports(
        service,
        *(report("ddp.py", MISS, host=f"gpu-{number}", launch="slurm 7", **upgrade) for number in range(64)),
        report("train.py", MISS, days_ago=1, user="ci", **upgrade),
        report("train.py", HIT, days_ago=2, labels=VISION),
        report("asr[1]", MISS, days_ago=3, labels=SPEECH, cause="the remote was down"),
        report("asr[1] old", MISS, days_ago=9, labels=SPEECH, cause="it was evicted"),
    )
    page.goto("/")
    follow(page, "Cold this week")
    assert jobs(page) == ["ddp.py", "train.py", "asr[1]"]
    assert rows(page, "#teams") == [
        "vision 2 of 3 65.0 s torch 2.13 -> 2.14 \xd72",
        "speech 1 of 1 1.0 s the remote was down",
    ]
    assert "64 nodes" in rows(page, "#run-list")[0]
    box = page.locator("#run-list").bounding_box()
    assert box["y"] + box["height"] <= page.viewport_size["height"]
    follow(page, "env")
    assert [row.split()[0] for row in rows(page, "#teams")] == ["prod", "(none)"]
    follow(page, "team=speech")
    assert jobs(page) == ["asr[1]"]
    assert fits_a_phone(page)

    page.goto("/?view=runs")
    page.get_by_label("Job").fill("train")
    page.get_by_label("Only cold").check()
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    assert jobs(page) == ["train.py"]
    for filters in ({"job": "dd*"}, {"job": "asr[1]"}, {"label": "Team=Speech", "since": "1w"}, {"user": "ci"}):
        page.goto(f"/?{urlencode(filters)}")
        options = [f"--{name}={text}" for name, text in filters.items()]
        assert jobs(page) == [
            line.split()[1] for line in cli("runs", "--remote", service.url, *options).splitlines()[1:]
        ]
        assert len(jobs(page)) == 1
    for query, cause in {"since=7": "not an age", "label=vision": "team=vision", "cold=maybe": "neither"}.items():
        assert page.goto(f"/?{query}").status == 400
        assert cause in page.inner_text("[role=alert]")


def test_a_run_has_its_misses_under_their_root_and_is_compared_with_the_launch_before(page, service):
    with kc.Cache(service.store) as cache:
        old, graph, kernel, shared = (cache.insert(entry(name)).id for name in ("old", "graph", "kernel", "shared"))
    kept = event("shared", "hit", id=shared)
    before = report("train.py", event("old", "hit", id=old), kept, days_ago=1, versions={"torch": "2.13"})
    events = [
        event("graph", seconds=9, reason="its source changed", id=graph, against=old),
        event("kernel", seconds=2, reason="its graph is new", id=kernel, root=graph),
        *(event(f"part {number}", id=f"{number:064x}", root=kernel) for number in range(40)),
        event("orphan", reason="its graph is new", id="a" * 64, root="b" * 64),
        *(event("circle", id=one * 64, root=other * 64) for one, other in ("cd", "dc")),
    ]
    facts = {"launch": "slurm 2", "versions": {"torch": "2.14"}, "cause": "torch 2.13 -> 2.14"}
    run = report("train.py", *events, kept, spent={"tracing": 6.0, "compiling": 30.0, "tuning": 0.0}, **facts)
    add_reports(service, before, run, report("train.py", kept, days_ago=0.001, host="other", **facts))

    page.goto(f"/?run={run.id}")
    assert page.inner_text("#headline") == "cold: torch 2.13 -> 2.14"
    assert rows(page, "#spent") == ["compiling 30.0 s", "tracing 6.0 s"]
    assert [row.split()[0] for row in rows(page, "#kernels")] == ["graph", "orphan", "circle", "circle", "shared"]
    assert {"verdict warm cold", "torch 2.13 2.14", "hits 2 1", "misses 0 45"} <= set(rows(page, "#previous"))
    assert page.inner_text("#went li").split()[0] == "old"
    assert page.inner_text("#came summary").startswith("45 entries")
    assert page.get_attribute("#previous thead a", "href") == f"?run={before.id}"
    assert page.get_attribute("#kernels small a", "href") == f"?entry={old}"
    page.get_by_text("41 misses that follow from it").click()
    follow(page, "All 41")
    assert len(rows(page, "#kernels")) == 41
    with page.expect_navigation():
        page.locator("#kernels").get_by_role("link", name="kernel", exact=True).click()
    assert page.locator("#why .reason").all_inner_texts() == ["its graph is new", "its source changed"]
    follow(page, run.id[:8])
    assert fits_a_phone(page)
    follow(page, "other")
    assert page.inner_text("#headline") == "warm"

    page.goto(f"/?entry={shared}")
    assert "No run's report tells" in page.inner_text("#why")


def test_the_search_finds_a_cuda_function_and_a_link_finds_any_name(page, service, tmp_path):
    source = "__global__ void first(int* x) {}\nnamespace ops { __global__ void rotate_half(float* x) {} }\n"
    source += '#define KERNEL(name) extern "C" __global__ void name##_pasted() {}\nKERNEL(gelu)\n'
    odd_names = ['"quoted"', "'quoted'", " padded ", f"gemm<{'1,' * 60}1>"]
    with kc.Cache(service.store) as cache:
        kc.compile_cuda(source, name="module", target="sm_90", cache=cache)
        for name in odd_names:
            cache.insert(kc.Entry(key(name), b"", name=name))
    (tmp_path / "rope.cu").write_text(source)
    command = [sys.executable, "-m", "kernelcache", "run", "--dir", service.store, "--", *LAUNCHER]
    subprocess.run([*command, compiler("nvcc"), "-arch=sm_90", "-c", "rope.cu"], cwd=tmp_path, check=True)
    for word in ("rotate_half", "ops::rotate_half", '"ROTATE*"', "gelu_pasted", "_ZN3ops11rotate_halfEPf"):
        page.goto(f"/?{urlencode({'q': word})}")
        assert sorted(names(page)) == ["module", "rope.cu"], word
    page.goto("/?q=halfEPf")
    assert names(page) == []
    for name in odd_names:
        page.goto(f"/?entry={key(name).id}")
        follow(page, "All of this name")
        follow(page, "Size")
        with page.expect_navigation():
            page.get_by_role("button", name="Search").click()
        assert names(page) == [name.strip()]
