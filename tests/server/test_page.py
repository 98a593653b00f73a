import shutil

import pytest

import kernelcache as kc
from tests.artifacts import entry
from tests.processes import require
from tests.servers import SECRET, Service

NASTY = "<script>document.title='owned'</script>\"'\\\n\x1b[31m{{ 7*7 }}"
ESCAPED = "<script>document.title='owned'</script>\"'\\\\n\\x1b[31m{{ 7*7 }}"


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path / "server") as started:
        yield started
        assert "Traceback" not in started.log()


def test_the_page_in_a_browser(service, node, uploaded):
    require(chromium := shutil.which("chromium") or shutil.which("chromium-browser"), "chromium is not installed")
    from playwright.sync_api import sync_playwright

    def compile_both(cache):
        for dtype in ("float32", "float16"):
            kc.jit(square, cache=cache).compile(kc.Spec((4, 4), dtype), target="sm_90")
        uploaded()

    def square(x):
        return x * x

    compile_both(node(service.url))
    for _ in range(3):
        compile_both(node(service.url))
    for number in range(110):
        kc.Cache(service.store).insert(entry(f"filler {number}", target="sm_80"))
    everywhere = {"name": NASTY, "log": NASTY, "files": {"<img src=x>.cu": NASTY.encode()}, "labels": {NASTY: NASTY}}
    kc.Cache(service.store).insert(kc.Entry(kc.Key({NASTY: NASTY}, NASTY, NASTY), b"", **everywhere))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        # With the page's own policy off, so that it is the escaping that is tested.
        page = browser.new_page(http_credentials={"username": "me", "password": SECRET}, bypass_csp=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))

        def search(text):
            page.get_by_role("searchbox").fill(text)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            return page.locator("#entries tbody tr")

        def is_inert():
            return page.locator("script, img").count() == 0 and page.title().endswith("kernelcache")

        page.goto(service.base)
        assert "75.0%" in page.inner_text("#hit-rate")
        assert "6 of 8" in page.inner_text("#hit-rate")
        assert "0.0 ms" not in page.inner_text("#saved b")[:6]
        assert "110 entries" in page.inner_text("#targets tr")
        assert ESCAPED in page.inner_text("#targets")
        assert ESCAPED in page.inner_text("#entries")
        assert is_inert()
        page.get_by_role("link", name="Next").click()
        page.wait_for_url("**page=2")
        assert page.locator("#entries tbody tr").count() == 13
        assert search('"><script>').count() == 0
        assert is_inert()
        assert search(" SQUARE sm_90").count() == 2
        page.locator("#entries tbody a").first.click()
        assert "float32[i0, i1] -> float16[i0, i1]" in page.inner_text("#why")
        assert "multiply" in page.inner_text("#parts")
        assert "__global__" in page.inner_text(".source")
        assert "kc_multiply" in page.inner_text("#resources")
        page.get_by_role("link", name="All entries").click()
        search("<script>").locator("a").click()
        assert "</script>" in page.inner_text("#log")
        assert page.inner_text("h1") == ESCAPED
        assert is_inert()
        assert page.goto(f"{service.base}/?entry=<img src=x>").status == 404
        assert is_inert()
        assert all(url.startswith(service.base) for url in requests)
    assert "default-src 'none'" in service.request("GET", "/")[2]["content-security-policy"]
