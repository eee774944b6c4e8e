"""Opening a report in headless Chromium."""

import contextlib
import shutil
import threading

from adump.report.page import server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE = 120_000  # milliseconds, so that only a page which is stuck fails
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# Under a debugger, V8 would otherwise parse the chart library again for each error that it catches.
_QUICK = ["--disable-gpu", "--js-flags=--no-enable-lazy-source-positions"]


@contextlib.contextmanager
def launched():
    """One window, since a tab opens far sooner than a window does."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET + _QUICK)
        window = browser.new_context(viewport={"width": 1280, "height": 900})
        window.set_default_timeout(PATIENCE)
        yield window
        browser.close()


def opened(browser, url=None):
    """A tab, and a list that collects console errors and requests for anything but the report."""
    page, trouble = browser.new_page(), []

    def is_own(request):
        own = page.url.partition("#")[0].partition("?")[0]
        return request.is_navigation_request() or request.url.startswith((own, "data:", "blob:"))

    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("dialog", lambda dialog: trouble.append(dialog.message))
    page.on("request", lambda request: is_own(request) or trouble.append(request.url))
    if url:
        load(page, url)
    return page, trouble


def load(page, url):
    page.goto(url)
    page.wait_for_selector("#shown", state="attached")


@contextlib.contextmanager
def served(result, study=None):
    """The address of a diff's page, served from a thread of this process."""
    with (
        server.listening(0) as listener,
        server.serving(result, listener, study or (lambda *_: None)) as (running, address),
    ):
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield address
        finally:
            running.shutdown()
            thread.join()
