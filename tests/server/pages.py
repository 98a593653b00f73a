"""A real service with Chromium in front of it, and reports to fill it with."""

import os
import shutil
import time

import pytest

import kernelcache as kc
from kernelcache.events.report import ReportedEvent, RunReport, totals_of
from kernelcache.workflows.sharing import report_entries
from tests.processes import require
from tests.servers import SECRET, Service

PHONE = {"width": 320, "height": 640}


@pytest.fixture(scope="module")
def browser():
    require(chromium := shutil.which("chromium") or shutil.which("chromium-browser"), "chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path / "server") as started:
        yield started
        assert "Traceback" not in started.log()


@pytest.fixture
def page(browser, service):
    """A tab that has the service's token, and must ask no other host for anything."""
    # With the page's own policy off, so that it is the escaping that is tested.
    tab = browser.new_page(
        base_url=service.base, http_credentials={"username": "me", "password": SECRET}, bypass_csp=True
    )
    urls = []
    tab.on("request", lambda request: urls.append(request.url))
    yield tab
    tab.close()
    assert [url for url in urls if not url.startswith(service.base)] == []


def follow(page, name):
    """Follows the first link with this text."""
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).first.click()


def names(page):
    """Lists the entries that are shown."""
    return page.locator("#entry-list tbody a").all_inner_texts()


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def event(name, outcome="miss", seconds=1.0, reason="", **others):
    tier = "remote" if outcome == "hit" else ""
    return ReportedEvent(name, "triton", outcome, tier, seconds, reason, "", "sm_90", None)._replace(**others)


def report(job, *events, days_ago=0.0, **others):
    totals = totals_of(events)
    started = time.time() - days_ago * 86_400
    return RunReport(os.urandom(8).hex(), job, "node", started, 60.0, 0, totals, 0, {}, events)._replace(**others)


def add_reports(service, *reports):
    with kc.Cache(service.store) as cache:
        for each in reports:
            cache.insert(report_entries.entry_for(each))
