"""Shrinking a tensor to the worst element of each cell."""

import itertools

import numpy as np
import pytest

from adump.analysis.compare.comparison import element_check
from adump.analysis.compare.tolerance import Override
from adump.analysis.verdict.results import Against
from adump.model.blocks import box_shape, c_strides, whole
from adump.model.sources import StridedSource
from adump.model.tensor import Tensor
from adump.report.values import cells
from adump.report.values.beside import Beside
from tests.support.dumps import normal


def beside(actual, expected):
    check = element_check(Tensor.of(actual), Tensor.of(expected), Override(0, 0.5))
    return Beside(check.actual, (), Against.DUMP, check)


@pytest.mark.parametrize("plane", [(0, 2), (2, 0), (1, 2), (None, 2)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_each_cell_has_its_worst_element(plane, order, monkeypatch):
    monkeypatch.setattr(cells, "ROWS", 4)
    monkeypatch.setattr(cells, "COLUMNS", 4)
    monkeypatch.setattr(cells, "COMPARED_ELEMENTS", 50)
    actual = np.asarray(normal(0, 12, 3, 14), order=order)
    box = slice(1, 11), slice(0, 3), slice(2, 13)
    found = cells.worst_elements(beside(actual, 0 * actual), box, [cells.Plane(*plane)])

    steps, worst = (3, 1, 3), {}
    for index in itertools.product(*(range(side.start, side.stop) for side in box)):
        cell = tuple((index[a] - box[a].start) // steps[a] for a in plane if a is not None)
        worst[cell] = max(worst.get(cell, index), index, key=lambda at: abs(actual[at]))
    due = sorted(worst.values(), key=lambda at: -abs(actual[at]))
    assert list(zip(*np.unravel_index(found["index"], actual.shape), strict=True)) == due
    assert found["got"].tolist() == [actual[at] for at in due]
    assert found["outside"].tolist() == [abs(actual[at]) > 0.5 for at in due]


def test_a_wrong_element_comes_before_a_nan_that_is_expected():
    shown = beside(np.float32([np.nan, 0.1, 9]), np.float32([np.nan, 0, 0]))
    found = cells.worst_elements(shown, whole((3,)), cells.planes((3,)))
    assert found["index"].tolist() == [2, 0, 1]


def test_one_bad_element_in_30_million_stays_visible():
    shape, at = (3, 2_000, 5_000), (2, 1_500, 3_750)

    def actual(box):
        block = np.ones(box_shape(box), "f4")
        if all(side.start <= i < side.stop for side, i in zip(box, at, strict=True)):
            block[tuple(i - side.start for side, i in zip(box, at, strict=True))] = 2
        return block

    shown = beside(Tensor("float32", shape, actual), np.broadcast_to(np.float32(1), shape))
    found = cells.worst_elements(shown, whole(shape), cells.planes(shape)[:1])
    assert found["index"][found["outside"]].tolist() == [np.ravel_multi_index(at, shape)]


@pytest.mark.parametrize("judged", [True, False])
def test_a_mask_hides_nothing_in_a_cell(judged):
    expected = np.full(4 * cells.COLUMNS, -np.inf, "f4")
    expected[[2, 5]] = np.nan, 1
    got = expected.copy()
    got[5] += 1e-6
    tensor = Tensor.of(got)
    check = element_check(tensor, Tensor.of(expected)) if judged else None
    shown = Beside(tensor, ("x",), Against.DUMP if judged else None, check)
    found = cells.worst_elements(shown, whole(got.shape), cells.planes(got.shape))
    assert found["index"][:2].tolist() == ([2, 5] if judged else [2, 4])


def test_a_column_is_not_read_row_by_row():
    data, reads = normal(0, 3, 700, 600), []

    def read(start, stop):
        reads.append(stop - start)
        return bytearray(data.reshape(-1).view("u1")[start:stop])

    source = StridedSource(read, "float32", c_strides(data.shape))
    box = slice(0, 3), slice(5, 700), slice(9, 11)
    assert np.array_equal(source(box), data[box])
    assert len(reads) == 6
    assert max(reads) <= 1 << 20
