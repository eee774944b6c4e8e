import io
import os
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from adump.analysis.compare.error_map import error_map

import adump
from adump.analysis.compare.comparison import element_check
from adump.analysis.results import DiffResult
from adump.analysis.verdict.results import OpResult, Verdict
from adump.model.blocks import box_shape
from adump.model.tensor import Tensor
from adump.report import plots
from adump.report.html import write_report
from tests.support import browser
from tests.support.dumps import info, normal, put, write

MARKUP = "</script><img src=//a.invalid onerror=alert(1)> $\\frac{$ {{7*7}}"


@pytest.fixture
def report(cli):
    x, c = normal(0, 3, 2, 50, dtype="c8"), normal(1, 3, 12, 2, dtype="c8")
    for path, wrong in (("a.h5", True), ("e.h5", False)):
        with adump.capture(path) as recorder:
            put(recorder, "source", [], [x], "Load")
            put(recorder, "interp", [x, c], [(c.conj() if wrong else c) @ x], "InterpByCoeff")
            for n in range(40):
                put(recorder, f"fine{n}", [], [np.float32([n + 1 + wrong * 1e-6])])
            builder = adump.OperatorInfoBuilder(MARKUP, MARKUP).additional_info(MARKUP, MARKUP)
            out = x.real * (1 + 1e3 * wrong)
            with recorder.op(builder.tensor(out, 1, axes=[MARKUP] * 3).build()):
                pass
            if wrong:
                recorder.report_exception(0, 0, 0, 507015, message=MARKUP)
    assert cli("diff", "a.h5", "e.h5", "--html", "report.html").code == 1
    assert "already exists" in cli("diff", "a.h5", "--html", "report.html").err
    return Path("report.html")


@pytest.mark.skipif(
    not (browser.CHROMIUM or os.environ.get("CI")), reason="Chromium is not installed"
)
def test_the_page_in_a_browser(report):
    with browser.opened(report) as (page, trouble):
        names = page.locator("#ops td.name").all_inner_texts
        assert "the coefficient is conjugated" in page.inner_text("header")
        assert page.locator("header").bounding_box()["height"] < 600
        assert (names()[:2], len(names())) == (["source", "interp"], 25)
        page.click("#next")
        assert MARKUP in names()
        page.click("th:has-text('error / tolerance') >> nth=0")
        assert names()[:2] == [MARKUP, "interp"]
        page.fill("#filter", "FINE3")
        assert len(names()) == 11
        page.fill("#filter", "")
        page.select_option("#verdict", "fault")
        assert not page.locator("#op-42 img >> nth=0").is_visible()
        page.click("#ops tbody tr >> nth=0")
        assert page.locator("#op-42 img >> nth=0").is_visible()
        assert "scaled by 1001" in page.inner_text("#op-42")
        assert "op 0 source (output 0)" in " ".join(page.inner_text("#op-1").split())
        assert page.eval_on_selector_all(
            "#op-1 img", "all => all.map(i => [i.alt, i.naturalWidth])"
        ) == [
            ["heat map of error, batch by subcarrier", 1050],
            ["heat map of error, symbol by subcarrier", 1050],
            ["magnitude and phase of actual and expected", 1050],
            ["histogram of error over tolerance", 1050],
        ]
        assert trouble == []


def test_markup_is_escaped_in_the_page_and_in_notebooks(report):
    dump = adump.open("a.h5")
    tail = adump.Dump(dump.path, dump.format, dump.ops[-3:])
    for text in (report.read_text(), tail._repr_html_(), adump.diff("a.h5", "e.h5")._repr_html_()):
        assert "&lt;img src=" in text
        assert "<img src=//" not in text
    assert "and 14 more" in dump._repr_html_()


@pytest.mark.parametrize("shape", [(100_000_000,), (4, 5_000, 5_000)])
def test_one_bad_element_in_100_million_stays_visible(shape):
    at = tuple(length * 3 // 4 for length in shape)

    def actual(box):
        block = np.ones(box_shape(box), "f4")
        if all(side.start <= i < side.stop for side, i in zip(box, at, strict=True)):
            block[tuple(i - side.start for side, i in zip(box, at, strict=True))] = 2
        return block

    trial = element_check(
        Tensor("float32", shape, actual), Tensor.of(np.broadcast_to(np.float32(1), shape))
    )
    found = error_map(trial, [tuple(range(len(shape) - 1))])
    assert (found.exact, found.histogram.sum(), found.worst[0].index) == (10**8 - 1, 1, at)
    assert np.argwhere(found.grids[0].cells > 1).tolist() == [[0 if len(shape) == 1 else 90, 192]]
    picture = plots.encode(plots.heat_map(found, found.grids[0], ("", ""), ""))
    pixels = matplotlib.image.imread(io.BytesIO(picture))[:, :850]  # left of the colour bar
    assert np.count_nonzero(pixels[..., 0] > pixels[..., 2] + 0.3) >= 4


def test_100_000_operators_with_long_names_stay_under_10_mb():
    ops = [
        OpResult(
            n,
            f"T{n}",
            f"{'层' * 50}{n}",
            Verdict.UNCHECKED,
            f"{n} {'why ' * 50}",
            step=n,
            rank=n % 64,
            position=n,
        )
        for n in range(100_000)
    ]
    write_report(DiffResult(Path("a.h5"), None, ops), Path("big.html"), False)
    assert Path("big.html").stat().st_size < 10_000_000


@pytest.mark.parametrize(
    "array",
    [
        np.array(1.0),
        np.arange(5),
        normal(0, 3, 400, 9),
        normal(0, 700, dtype="c8"),
        np.full((2, 2), np.nan),
        np.eye(3, dtype=bool),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_any_tensor_can_be_drawn(cli, array):
    assert cli("show", write("a.h5", info(MARKUP, [array])), 0, "--plot", "out.png").code == 0
    pixels = matplotlib.image.imread("out.png")
    green = np.count_nonzero(np.abs(pixels[..., :3] - [0, 200 / 255, 83 / 255]).sum(-1) < 0.01)
    assert (green > 100_000) == bool(np.isnan(array).any())
