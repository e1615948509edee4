import shutil

import pytest

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync"


@pytest.fixture
def browse(project):
    """Opens report.html. Afterwards, the page must have logged, asked and fetched nothing."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    noise, requests, address = [], [], (project / "report.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS.split())
        page = browser.new_page(offline=True)
        page.set_default_timeout(120_000)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda each: noise.append(each))
        page.on("request", lambda request: requests.append(request.url))

        def open_report():
            page.goto(address)
            page.wait_for_selector("body[data-ready]")
            return page

        yield open_report
        browser.close()
    assert noise == []
    assert set(requests) == {address}
