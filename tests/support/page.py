"""Driving and reading the report's page."""

from pathlib import Path
from urllib.parse import urlencode

_READABILITY = Path(__file__).with_name("readability.js").read_text()
_VISIT = """hash => new Promise(done => {
    if (location.hash === '#' + hash) return done();
    addEventListener('hashchange', () => done(), {once: true});
    location.hash = hash;
})"""
# A chart is drawn a moment after the page changes size, and a position is good only after that.
_SETTLED = "chart => chart._fullLayout?.width === chart.clientWidth"


def visit(page, **state):
    page.evaluate(_VISIT, urlencode({"view": "operators", **state}))


def column(page, title):
    cells = f"#table td[data-title='{title}']"
    return page.locator(f"{cells} > a" if title == "operator" else cells).all_inner_texts()


def element(page, index):
    """What the page says of the chosen element, once that is `index`."""
    text = ", ".join(map(str, index))
    page.wait_for_selector(f"#values[aria-busy=false] #element-index[value='{text}']")
    read = "all => all.map(one => [one.dataset.field ?? 'standing', one.textContent])"
    return dict(page.eval_on_selector_all("#element output, #element .badge", read))


def _chart(page, name):
    chart = page.wait_for_selector(name)
    page.wait_for_function(_SETTLED, arg=chart)
    chart.scroll_into_view_if_needed()
    return chart


def cell_position(page, row, column):
    page.wait_for_selector("#values[aria-busy=false]")
    place = """(map, [row, column]) => {
        const {x, y} = map.getBoundingClientRect(), {xaxis, yaxis} = map._fullLayout;
        return [x + xaxis._offset + xaxis.l2p(column), y + yaxis._offset + yaxis.l2p(row)];
    }"""
    return _chart(page, "#map").evaluate(place, [row, column])


def point_position(page, verdict):
    """Of the first operator with this verdict, in the chart of errors."""
    place = """(chart, verdict) => {
        const at = chart.data.findIndex(trace => trace.name === verdict);
        const point = chart.querySelectorAll('.scatterlayer .trace')[at].querySelector('.point');
        const {x, y, width, height} = point.getBoundingClientRect();
        return [x + width / 2, y + height / 2];
    }"""
    return _chart(page, "#error-chart").evaluate(place, verdict)


def readability(page):
    """What is hard to read: low contrast, a broken word, or anything wider than the screen."""
    return page.evaluate(_READABILITY)
