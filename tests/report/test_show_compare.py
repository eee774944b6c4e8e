"""`adump show` with got beside expected."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.dumps import info, write

X = np.arange(40, dtype=np.float32).reshape(5, 8)


@pytest.fixture(autouse=True)
def dumps(isolated):
    wrong = 2 * X
    wrong[3, 6] = 61.5
    write("a.h5", info("first", [], [X]), info("double", [X], [wrong], "Double"))
    write(
        "e.h5",
        info("extra", [], [X[0]], "Other"),
        info("first", [], [X]),
        info("double", [X], [2 * X], "Double"),
    )
    Path("ref.py").write_text("def double(x):\n    return 2 * x\n")


@pytest.mark.parametrize("how", [("--expected", "e.h5"), ("--reference", "Double=ref.py:double")])
def test_it_starts_around_the_worst_element(cli, how):
    lines = [line.split() for line in cli("show", "a.h5", "double", *how).out.splitlines()]
    assert ["index", "got", "expected", "error", "bound"] in lines
    (wrong,) = [line for line in lines if line[-1:] == ["outside"]]
    assert wrong[:5] == ["[3,", "6]", "61.5", "60", "1.5"]


def test_a_slice_and_a_tolerance_choose_the_elements_and_their_bound(cli):
    words = "show", "a.h5", 1, "--expected", "e.h5", "--rtol", 0, "--atol", 2, "--json"
    (found,) = cli(*words, "--slice", "3,6:1:-4").json["compared"]
    assert found["elements"] == [
        {"index": [3, 6], "got": 61.5, "expected": 60, "error": 1.5, "bound": 2, "outside": False},
        {"index": [3, 2], "got": 52, "expected": 52, "error": 0, "bound": 2, "outside": False},
    ]
    (found,) = cli(*words, "--tensor", "input0", "--slice", "1,1").json["compared"]
    assert (found["label"], found["elements"][0]["expected"]) == ("input 0", 9)


def test_it_says_why_there_is_nothing_to_compare_with(cli):
    assert "no expected values: no reference" in cli("show", "a.h5", 1, "--compare").out
    assert "compared" not in cli("show", "a.h5", 1, "--json").json
    misfit = cli("show", "a.h5", 1, "--expected", "e.h5", "--slice", "9,0")
    assert (misfit.code, misfit.err.count("\n")) == (2, 1)
