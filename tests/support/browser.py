"""Opening a report in headless Chromium."""

import contextlib
import shutil

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def opened(path):
    """Yield the page, and a list that collects console errors and requests for anything else."""
    from playwright.sync_api import sync_playwright

    url, trouble = path.resolve().as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
        page = browser.new_page(viewport={"width": 1200, "height": 700}, offline=True)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.on("request", lambda r: r.url.startswith((url, "data:")) or trouble.append(r.url))
        page.goto(url)
        yield page, trouble
        browser.close()
