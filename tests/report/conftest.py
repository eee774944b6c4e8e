"""One browser, and one pair of runs whose page is opened in both of its forms."""

import contextlib
import os

import pytest

import adump
from adump.analysis.precision.study import study
from adump.report.html import write_report
from tests.support import browser as browsing
from tests.support import stack


@pytest.fixture(scope="package")
def browser():
    if not (browsing.CHROMIUM or os.environ.get("CI")):
        pytest.skip("Chromium is not installed")
    with browsing.launched() as launched:
        yield launched


@pytest.fixture(scope="package")
def stack_result():
    return adump.diff(stack.run(faulty=True), stack.run(faulty=False))


@pytest.fixture(scope="package")
def ranking():
    return study(stack.small_model(), references=stack.REFERENCES, max_error=1e-5)


@pytest.fixture(scope="package", params=["file", "served"])
def form(request, browser, stack_result, ranking, tmp_path_factory):
    with contextlib.ExitStack() as closing:
        if request.param == "file":
            path = tmp_path_factory.mktemp("report") / "report.html"
            write_report(stack_result, path, False, ranking)
            url = path.as_uri()
        else:
            url = closing.enter_context(browsing.served(stack_result, lambda *_: ranking))
        page, trouble = browsing.opened(browser, url)
        page.served, page.trouble = request.param == "served", trouble
        yield page
        page.close()


@pytest.fixture
def page(form):
    """The page of `stack`, with no filter and nothing open. It must log no error."""
    form.evaluate("location.hash = 'view=operators'")
    form.wait_for_selector("#operators")
    yield form
    trouble, form.trouble[:] = list(form.trouble), []
    assert trouble == []
