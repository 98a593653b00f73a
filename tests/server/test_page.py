"""The page's entries, and the page as a whole, in Chromium."""

import os
import time
from urllib.parse import urlencode

import pytest

import kernelcache as kc
from tests.artifacts import entry, key, record_file
from tests.server.pages import add_reports, event, fits_a_phone, follow, names, report

pytestmark = pytest.mark.slow

NASTY = "<script>document.title='owned'</script>\"'\\\n\x1b[31m\u202e{{ 7*7 }}"
ESCAPED = "<script>document.title='owned'</script>\"'\\\\n\\x1b[31m\\u202e{{ 7*7 }}"


@pytest.fixture
def stocked(service):
    """A traced kernel in two dtypes for two GPUs, and a few entries of other origins."""
    cache = kc.Cache(service.store)
    for dtype in ("float32", "float64"):
        for target in ("sm_80", "sm_90"):
            kc.jit(lambda x: x * x, cache=cache).compile(kc.Spec((4, 4), dtype), target=target)
    for name, origin, target, toolchain, size, seconds, details in (
        ("softmax", "triton", "sm_90a", "triton 3.4.0", 10, 3, {"signature": "x: *fp64"}),
        ("softplus", "triton", "sm_100", "triton 3.4.0", 90_000, 1, {"signature": "x: *bf16, n: 90"}),
        ("rope.cu", "cc", "sm_89", "nvcc 12.8", 10, 200, {}),
        ("rope.cu", "cc", "sm_89", "nvcc 13.0", 10, 100, {}),
        ("mine", "mylib", "tpu v5", "xla", 10, 0, {}),
    ):
        facts = {"name": name, "origin": origin, "compile_seconds": seconds, "details": details}
        cache.insert(kc.Entry(key(name, target, toolchain), os.urandom(size), **facts))
    cache.insert(kc.Entry(key("headers"), b"", name="headers", role="memo"))
    month_ago = time.time() - 30 * 86_400
    os.utime(record_file(service.store, key("mine", "tpu v5", "xla").id), (month_ago, month_ago))


def test_the_search_and_the_filters_speak_the_language_of_ls(page, service, stocked, cli):
    def found(**parameters):
        assert page.goto("/?" + urlencode(parameters, doseq=True)).status == 200
        return sorted(names(page))

    traced = "<lambda>"
    for text, expected in {
        "soft*": ["softmax", "softplus"],
        "*max": ["softmax"],
        " SOFT  Triton ": ["softmax", "softplus"],
        "9.0": [traced] * 2,
        "90": [traced] * 2,
        "H100": [traced, traced, "softmax"],
        "NVIDIA RTX 4090": ["rope.cu"] * 2,
        "float64": [traced, traced, "softmax"],
        "float64 A100": [traced],
        "bfloat16": ["softplus"],
        "float16": [],
        "nvcc 13": ["rope.cu"],
        "headers": [],
    }.items():
        assert found(q=text) == expected, text
    printed_ids = [line.split()[0] for line in cli("ls", "--dir", service.store, "--name", "rope.cu").splitlines()[1:3]]
    for printed in printed_ids:
        assert "-" in printed
        assert found(q=printed) == ["rope.cu"]
        assert page.inner_text("#entry-list tbody code") == printed
        assert page.goto(f"/?entry={printed}").status == 200
    for filters in (
        {"name": ["soft*", "MINE"]},
        {"target": ["8.0, L4"]},
        {"target": ["cuda"], "origin": ["cc,triton"]},
        {"target": ["tpu v5"]},
        {"toolchain": ["nvcc 12"]},
        {"older-than": ["1w"]},
        {"newer-than": ["1w"], "origin": ["jit", "mylib"]},
    ):
        options = [f"--{name}={text}" for name, texts in filters.items() for text in texts]
        listed = sorted(row["name"] for row in cli("ls", "--dir", service.store, "--json", *options))
        assert found(**filters) == listed != []
    assert found(q="headers", all=1) == ["headers"]
    for query, cause in {
        "target=sm90x": "is not a target",
        "older-than=30": "is not an age",
        "q=" + "a+" * 11: "at most 10 words",
        "origin=" + "a," * 60: "50 values",
        "q=" + "a" * 1001: "at most 1,000 characters",
    }.items():
        assert page.goto(f"/?{query}").status == 400
        assert cause in page.inner_text("main")


def test_totals_sorting_and_an_entry_by_keyboard_alone(page, stocked):
    def press_on(text, key="Enter"):
        """Tabs to the next link, field or summary that has this text or name, and presses a key there."""
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.name || document.activeElement.innerText").strip() == text:
                return page.keyboard.press(key)
        pytest.fail(f"Tab does not reach {text}")

    def go(text):
        with page.expect_navigation():
            press_on(text)

    page.goto("/")
    assert page.inner_text("#count b") == "10"
    assert page.locator("#origins tbody tr", has_text="cc").inner_text().split()[1::3] == ["2", "5"]
    go("triton")
    assert sorted(names(page)) == ["softmax", "softplus"]
    go("Entries")
    go("Compile")
    assert names(page)[:2] == ["rope.cu", "rope.cu"]
    assert page.inner_text("th[aria-sort=descending]").strip() == "Compile"
    go("Compile")
    assert names(page)[0] == "mine"
    go("Size")
    assert names(page)[0] == "softplus"
    go("Target")
    assert page.locator("#entry-list td:nth-child(3)").all_inner_texts()[-3:] == ["sm_90a", "sm_100", "tpu v5"]

    page.goto("/?sort=age")
    press_on("q", "End")
    page.keyboard.type("float64")
    press_on("Filters")
    press_on("target", "End")
    page.keyboard.type("9.0")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert "sort=age" in page.url
    assert "multiply" in page.inner_text("#entry-list tbody")
    go("<lambda>")
    # The other GPU's build is older and as near, but it is the dtype that is new for this one.
    assert "float32[i0, i1] -> float64[i0, i1]" in page.inner_text("#why")
    assert "sm_80" not in page.inner_text("#why")
    assert "test_page.py:" in page.inner_text("#facts")
    assert "__global__" in page.inner_text(".source")
    assert "kc_multiply" in page.inner_text("#resources")
    assert fits_a_phone(page)
    go("Open the nearest entry")
    assert "float32" in page.inner_text("#parts")


def test_a_long_list_has_pages_and_the_links_of_0_2_still_work(page, service):
    page.goto("/")
    assert "No entries yet" in page.inner_text("#entries")
    assert "No runs yet" in page.inner_text("#runs")
    with kc.Cache(service.store) as cache:
        for number in range(110):
            cache.insert(entry(f"filler {number:03}", target=f"target {number % 25}"))
    page.goto("/")
    assert page.locator("#targets tbody tr").count() == 21
    assert sum(map(int, page.locator("#targets td:nth-child(2)").all_inner_texts())) == 110
    follow(page, "Name")
    follow(page, "Next")
    assert names(page) == [f"filler {number}" for number in range(100, 110)]
    for query, count in {"q=filler&page=2": 10, "q=&page=99": 10, "page=x&sort=none": 100}.items():
        page.goto(f"/?{query}")
        assert len(names(page)) == count
    damaged = key("filler 000", "target 0").id
    record_file(service.store, damaged).write_bytes(b"damaged")
    assert page.goto(f"/?entry={damaged}").status == 404
    assert "damaged" in page.inner_text("main")


@pytest.mark.parametrize(("text", "shown"), [(NASTY, ESCAPED), ("W" * 190, "W" * 190)], ids=["markup", "long"])
def test_any_text_stays_text_and_fits_a_phone(page, service, text, shown):
    everywhere = {"name": text, "log": text, "origin": text, "labels": {text: text}, "details": {f"{text}.": text}}
    odd = kc.Entry(kc.Key({text: text}, text, text), b"", files={"<img src=x>.cu": text.encode()}, **everywhere)
    kc.Cache(service.store).insert(odd)
    events = [
        event(text, outcome, 1, text, origin=text, target=text, tier=text, id=text) for outcome in ("miss", "hit")
    ]
    run = report(text, *events, event("a\ud800", "bypass"), host=text, not_covered={text: text})
    facts = dict.fromkeys(("user", "launch", "cause", "failure"), text) | {"labels": {text: text}}
    facts |= {"versions": {text: text}, "spent": {text: 1.0}, "host": text}
    follower = event(text, reason=text, id=odd.id, root=text, against=text)
    told = report(text[:-1], *events, follower, **facts)
    add_reports(service, run, told, told._replace(id="1" * 16), told._replace(id="2" * 16, launch="", started=1.0))
    typed = urlencode(dict.fromkeys(("q", "name", "job", "period", "sort"), text))
    for query, places in {
        "": ["#origins", "#targets", "#entry-list", "#run-list"],
        "view=runs": ["#run-list", "#run-list .cause", "#teams"],
        f"run={told.id}": ["#headline", "#failure", "#about", "#versions", "#nodes"],
        f"run={run.id}": ["h1", "#not-covered", "#origins", "#kernels small"],
        f"entry={odd.id}": ["h1", "#facts", "#parts", "#why"],
        typed: [],
        f"view=runs&{typed}": [],
        urlencode({"target": text[:9]}): [],
        urlencode({"entry": text}): [],
        urlencode({"run": text}): [],
    }.items():
        source = page.goto(f"/?{query}").text()
        assert source.replace("\n", "").isprintable(), query
        assert page.locator("script, img").count() == 0, query
        assert page.title().endswith("kernelcache"), query
        for place in places:
            assert shown in page.inner_text(place), (query, place)
        assert fits_a_phone(page), query
    page.goto(f"/?run={run.id}")
    follow(page, "All runs of this job")
    assert page.inner_text("#runs h2") == "1 run"
    assert "default-src 'none'" in service.request("GET", "/")[2]["content-security-policy"]
