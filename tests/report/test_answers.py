"""The page's answer to runs that a quick look would get wrong, in both of its forms."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import adump
from adump.model.records import DeviceInfo, ExceptionInfo
from adump.report.html import write_report
from adump.report.page import excerpts
from tests.support import browser as browsing
from tests.support.dumps import normal
from tests.support.page import column, element, visit
from tests.support.stack import operator

X, W = normal(0, 4, 6), normal(1, 6, 5)
REFERENCES = {"Log": np.log, "Neg": np.negative, "Mm": np.matmul}
REFERENCES |= {"Double": lambda x: 2 * x, "Triple": lambda x: 3 * x}


def dump(*ops):
    return adump.Dump(Path("run.h5"), "test", list(ops))


@pytest.fixture(scope="module")
def tab(browser):
    page, trouble = browsing.opened(browser)
    yield page, trouble
    page.close()


@pytest.fixture(params=["file", "served"])
def page_of(request, tab):
    page, trouble = tab
    paths = (Path(f"report{number}.html").resolve() for number in itertools.count())

    def opened(*dumps):
        types = {op.type for op in dumps[0].ops} | {op.type for op in dumps[-1].ops}
        with np.errstate(invalid="ignore"):
            result = adump.diff(
                *dumps, references={t: f for t, f in REFERENCES.items() if t in types}
            )
        if request.param == "file":
            write_report(result, path := next(paths), False)
            url = path.as_uri()
        else:
            url = closing.enter_context(browsing.served(result))
        # Precision's view draws no chart, which saves loading the library where none is needed.
        browsing.load(page, f"{url}#view=precision")
        return page

    trouble.clear()
    with contextlib.ExitStack() as closing:
        yield opened
    assert trouble == []


def test_a_pass_with_nan_or_with_unchecked_operators_is_not_green(page_of):
    with np.errstate(invalid="ignore"):
        logs = np.log(X)
    doubled = operator("Double", "double", [X], [2 * X])
    assert page_of(dump(doubled)).get_attribute("#answer", "class") == "good"

    page = page_of(dump(doubled, operator("Unknown", "odd", [X], [X + 1])))
    assert page.get_attribute("#answer", "class") == "doubtful"
    assert "1: no reference (1 Unknown)" in page.inner_text("#answer")
    assert page.title() == "PASS, but with doubts: run.h5"
    assert page.inner_text("#answer dd >> nth=0") == "1 computing operator went unchecked"

    page = page_of(dump(doubled, operator("Log", "log", [X], [logs])))
    assert page.get_attribute("#answer", "class") == "doubtful"
    assert page.inner_text(".headline") == "PASS, but with NaN"
    assert "op=1" in page.get_attribute("#answer a:has-text('NaN is made by op 1')", "href")
    assert page.text_content("#table tbody tr >> nth=0").startswith("1match NaNlog")


def test_a_changed_weight_names_its_operator_and_an_exception_its_slots(page_of):
    def run(weight, **failure):
        product = operator("Product", "fc", [X, weight], [X @ weight])
        return dump(product, operator("Launch", "next", [], [X], **failure))

    assert "op 0  fc" in page_of(run(2 * W), run(W)).inner_text("#answer")
    blocks = (
        DeviceInfo("args before", 0, 8, b"\7" + bytes(7)),
        DeviceInfo("args after", 0, 8, bytes(8)),
    )
    page = page_of(run(W, exception=ExceptionInfo(return_code=507015), device_infos=blocks))
    assert "slot 0: 0000000000000007 became 0000000000000000" in page.inner_text("#answer")


def test_regions_that_differ_stand_side_by_side_with_their_evaluated_values(page_of):
    def run(*steps):
        ops, value = [], X
        for op_type in steps:
            result = REFERENCES[op_type](value)
            ops.append(
                operator(op_type, f"block/{op_type.lower()}", [value], [result], module="block")
            )
            value = result
        return dump(*ops, operator("Mm", "head/mm", [value, W], [value @ W], module="head"))

    page = page_of(run("Triple"), run("Neg", "Double"))
    visit(page, view="precision", op=0, at="1,2")
    found = element(page, (1, 2))
    assert (float(found["got"]), float(found["expected"])) == (
        3 * float(X[1, 2]),
        -2 * float(X[1, 2]),
    )
    cells = page.locator("#sides .sides > div").all_inner_texts()
    assert [cell.split()[0] for cell in cells] == ["Triple", "Neg", "nothing", "Double"]


def test_masks_hide_nothing_and_a_training_is_charted_by_its_steps(page_of, monkeypatch):
    """One page, since the chart library takes a moment to load."""
    monkeypatch.setattr(excerpts, "DETAILS_BUDGET", 0)  # a fault's values do not need its record

    def run(wrong):
        scores, huge = (np.where(np.tri(4, 6), X, mask) for mask in (-np.inf, -1e9))
        scores[3, 0] = np.nan
        if wrong:
            scores[0, 4], huge[np.tri(4, 6) > 0] = np.nan, 1.5 * X[np.tri(4, 6) > 0]
        ops = [operator("Scores", "scores", [], [scores]), operator("Huge", "huge", [], [huge])]
        for at in range(58):
            context = {"backward": 10 <= (at + 2) % 30 < 25}
            ops.append(operator("Op", f"op{at}", [], [X + at], context=context))
        return dump(*(replace(op, train_step=at // 30) for at, op in enumerate(ops)))

    page = page_of(run(True), run(False))
    assert page.locator("#outputs .badge.nonfinite").all_text_contents() == ["NaN"]
    visit(page, find="huge")
    assert column(page, "relative error") == ["0.5"]
    assert column(page, "against") == ["other run (mask left out)"]

    visit(page)
    expect(page.locator("#error-chart .xtick")).to_have_text(["forward", "backward", "update"] * 2)
    shapes = page.eval_on_selector("#error-chart", "chart => chart.layout.shapes")
    assert [shape["x0"] for shape in shapes if shape.get("name") == "boundary"] == [29.5]

    visit(page, op=0)
    element(page, (0, 4))
    colours = page.eval_on_selector(
        "#map",
        """map => [[0, 4], [3, 0], [0, 5]].map(([y, x]) =>
            map.data.find(layer => layer.z[y][x] !== null).colorscale[0][1])""",
    )
    assert len(set(colours)) == 3
    assert page.inner_text("#values .key >> nth=0") == "wrong NaN or infinity"
