"""The page in a browser, in both of its forms. `tests/support/stack.py` has the runs."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from adump.report import diff_view
from tests.support import stack
from tests.support.page import cell_position, column, element, point_position, readability, visit

GOT, EXPECTED = (stack.layer_values(faulty)[21] for faulty in (True, False))


def test_the_answer_is_the_terminals(page, stack_result):
    shown = " ".join(page.text_content("#answer").split())
    lines = list(diff_view.diff_lines(stack_result))
    first_fault = lines[lines.index("") + 1 : lines.index("", lines.index("") + 1)]
    for line in [*lines[:2], *first_fault[1:]]:
        assert " ".join(line[13:].split()) in shown
    assert page.text_content("#answer h2").split()[:4] == [
        "fault",
        "op",
        "44",
        "model.layers.10.attention/mix",
    ]
    assert page.get_attribute("#answer", "class") == "bad"
    assert page.locator("#outputs .badge").all_text_contents().count("differs") == 3


def test_an_element_is_read_by_index_by_hovering_and_by_clicking(page):
    visit(page, op=stack.FAULT)
    found = element(page, stack.WRONG_AT)
    assert (np.float32(found["got"]), np.float32(found["expected"])) == (
        GOT[stack.WRONG_AT],
        EXPECTED[stack.WRONG_AT],
    )
    assert (found["error"], found["standing"]) == ("4", "outside the bound")
    assert 0 < float(found["bound"]) < 1e-2

    page.fill("#element-index", "[0, -1, 3]")
    page.press("#element-index", "Enter")
    found = element(page, (0, 2, 3))
    assert (np.float32(found["got"]), found["standing"]) == (GOT[0, 2, 3], "within the bound")

    visit(page, op=stack.FAULT, slice="1,:,:")
    page.mouse.move(*cell_position(page, row=1, column=6))
    expect(page.locator("#map .hovertext")).to_contain_text(
        f"[1, 1, 6] within the boundgot {GOT[1, 1, 6]:.6g}"
    )
    page.mouse.click(*cell_position(page, row=1, column=6))
    assert np.float32(element(page, (1, 1, 6))["got"]) == GOT[1, 1, 6]

    page.fill("#element-index", "2, 0, 0")
    page.press("#element-index", "Enter")
    assert "to [1, 2, 7]" in page.inner_text("#element .problem")
    assert page.locator("#element output:visible, #element .badge:visible").count() == 0


def test_axes_and_slice_are_chosen_and_a_drag_zooms(page):
    visit(page, op=stack.FAULT)
    page.select_option("#axis-down", "0")
    expect(page.locator("#map .ytitle")).to_have_text("axis 0")
    page.fill("#slice-1", "2")
    page.press("#slice-1", "Enter")
    page.select_option("#colour", "got")
    numbers = page.locator("#map .textpoint")
    expect(numbers).to_have_count(16)
    assert sorted(map(float, numbers.all_text_contents())) == pytest.approx(
        sorted(GOT[:, 2].flat), rel=6e-3
    )
    page.mouse.move(*cell_position(page, row=0, column=2))
    page.mouse.down()
    page.mouse.move(*cell_position(page, row=1, column=4), steps=2)
    page.mouse.up()
    expect(page.locator("#slice-2")).to_have_value("2:5")


def test_a_large_tensor_keeps_its_fault_and_the_file_says_what_it_lacks(page):
    values = stack.large_values(faulty=True)
    visit(page, op=stack.LARGE_FAULT, at="2,151,41")
    assert np.float32(element(page, (2, 151, 41))["got"]) == values[2, 151, 41]
    assert page.inner_text("#worst td >> nth=0") == str(list(stack.LARGE_WRONG_AT))
    visit(page, op=stack.LARGE_FAULT, slice="0,0:4,290:298", at="0,1,293")
    if page.served:
        assert np.float32(element(page, (0, 1, 293))["got"]) == values[0, 1, 293]
    else:
        expect(page.locator("#values")).to_contain_text("does not hold the element [0, 1, 293]")
        assert page.inner_text("#values code >> nth=0") == "adump view actual.h5 expected.h5"


def test_text_from_a_dump_stays_text_and_integers_stay_exact(page):
    visit(page, index=stack.MARKUP_FAULT)
    expect(page.locator("#error-chart .xtick")).to_have_text([re.compile(r"a> \$x \{\{7\*7}}")])
    page.mouse.move(*point_position(page, "fault"))
    expect(page.locator("#error-chart .hovertext")).to_contain_text(stack.MARKUP)
    assert column(page, "operator") == [stack.MARKUP]
    visit(page, op=stack.MARKUP_FAULT)
    assert element(page, (0, 0))["got"] == str(stack.BIG_INTEGER + 2)
    assert page.text_content("#map .ytitle").endswith(stack.MARKUP[-29:])
    assert page.locator("#sides mark").all_inner_texts() == ["eps=2", "eps=1"]
    assert page.locator("img, [href=x], .chart a").count() == 0


def test_the_error_is_followed_through_the_tree_and_the_links(page):
    def node(path):
        return page.locator(f".node:has([id='module-{path}'])").inner_text().split()[1:]

    added = np.linalg.norm(GOT - EXPECTED) / np.linalg.norm(EXPECTED)
    assert node("model.layers.10") == ["fault", f"{added:.2g}"]
    assert [node(f"model.layers.{n}") for n in (1, 11)] == [["match", "0"], ["inherited", "0"]]
    visit(page, rank=1)
    lines = [line.split() for line in page.locator("#tree .node").all_inner_texts()[1:3]]
    assert [line[:3] for line in lines] == [["whole", "run", "failed"], ["rank", "1", "match"]]
    page.click("#whole-run")
    page.click("[id='module-model.layers.11']")
    page.click("#table tbody tr >> nth=0")
    expect(page.locator("#operator-title")).to_contain_text("op 46")
    for label, index in (("read by", 47), ("input 0", 46), ("origin", stack.FAULT)):
        page.click(f"#flow dt:text-is('{label}') + dd a")
        expect(page.locator("#operator-title")).to_contain_text(f"op {index}")
    visit(page, op=stack.FAILED)
    expect(page.locator("#record")).to_contain_text(
        "slot 1: 0000000000002000 became 0000000000000000"
    )


def test_the_chart_names_the_layers_follows_the_filter_and_opens_an_operator(page):
    points = page.locator("#error-chart .scatterlayer .point")
    visit(page, module="model", rank=0, step=1)
    expect(points).to_have_count(2 * stack.LAYERS)
    expect(page.locator("#error-chart .xtick >> nth=20")).to_have_text("…yers.10.attention/mix")
    visit(page, module="model", rank=0)
    expect(points).to_have_count(4 * stack.LAYERS)
    assert page.locator("#error-chart .xtick").all_text_contents()[:3] == [
        "layers.0",
        "layers.1",
        "layers.2",
    ]
    assert page.locator("#error-chart .annotation").all_text_contents() == ["step 0", "step 1"]
    page.mouse.click(*point_position(page, "fault"))
    expect(page.locator("#operator-title")).to_contain_text(f"op {stack.FAULT}")


def test_the_table_starts_at_what_matters_and_is_filtered_and_sorted(page):
    def shown(count):
        expect(page.locator("#shown")).to_have_text(f"1 to {min(count, 50)} of {count}")
        return [int(index) for index in column(page, "op")]

    assert shown(stack.COUNT)[:7] == [44, 48, 49, 50, 45, 46, 47]
    page.fill("#filter-module", "layers.1")
    assert shown(8) == [2, 3, 26, 27, 53, 54, 77, 78]
    page.select_option("#filter-rank", "0")
    page.select_option("#filter-step", "1")
    assert shown(2) == [26, 27]
    page.click("#filter-clear")
    page.fill("#filter-find", "LAYERS.1?.*mlp")
    page.fill("#filter-index", "21, 40-60")
    assert sorted(shown(3)) == [21, 45, 47]
    page.click("#filter-inherited")
    assert shown(2) == [45, 47]
    assert column(page, "against") == ["other run"] * 2
    orders = {"ratio": "error / bound", "relative": "relative error", "cosineGap": "cosine"}
    for sort, title in orders.items():
        visit(page, index="43-48")
        page.select_option("#sort", sort)
        figures = [float(cell) for cell in column(page, title)]
        assert figures == sorted(figures, reverse=title != "cosine")
        assert len(set(figures)) > 3


def test_reload_and_back_land_on_the_filter_and_the_open_operator(page):
    page.click("#filter-inherited")
    page.click("#table a >> nth=1")
    page.fill("#element-index", "1, 0, 7")
    page.press("#element-index", "Enter")
    before = element(page, (1, 0, 7))
    page.reload()
    assert element(page, (1, 0, 7)) == before
    expect(page.locator("#operator-title")).to_contain_text("op 46")
    page.go_back()
    page.go_back()
    expect(page.locator("#operator")).to_be_hidden()
    assert column(page, "op") == ["45", "46", "47"]


def test_the_keyboard_opens_reads_and_closes(page):
    page.focus("#sort-cosineGap")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    element(page, stack.WRONG_AT)
    page.focus("#slice-2")
    for key, index in (("Tab", (1, 2, 5)), ("ArrowRight", (1, 2, 6)), ("ArrowUp", (1, 1, 6))):
        page.keyboard.press(key)
        assert np.float32(element(page, index)["got"]) == GOT[index]
    page.keyboard.press("Escape")
    expect(page.locator("#table a >> nth=0")).to_be_focused()
    expect(page).not_to_have_url(re.compile("op="))


def test_the_precision_ranking(page):
    page.click("#view-precision")
    if page.served:
        page.click("#ranking-start")
    expect(page.locator("#ranking h2")).to_contain_text("KEEP WIDE")
    rows = [row.split() for row in page.locator("#ranking td.wide").all_inner_texts()]
    assert rows == [["rounds", "keep", "wide"], ["exact"]]


def test_every_view_is_readable_at_390_pixels_in_both_themes(page):
    page.set_viewport_size({"width": 390, "height": 800})
    views = {"#error-chart .point": {}, "#ranking table": {"view": "precision", "limit": 1}}
    views["#map image"] = {"op": stack.LARGE_FAULT}
    views["#sides mark"] = {"op": stack.MARKUP_FAULT}
    for ready, state in views.items():
        visit(page, **state)
        page.wait_for_selector(ready)
        page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
        for theme in ("dark", "light"):
            page.emulate_media(color_scheme=theme)
            assert readability(page) == []
    page.set_viewport_size({"width": 1280, "height": 900})
    page.eval_on_selector_all("#answer details", "all => all.forEach(one => one.open = false)")
