"""What a pass leaves open, in the words that the terminal and the page share."""

import numpy as np
import pytest
import torch

import adump
from adump.analysis.diagnose.words import plural
from adump.analysis.verdict.results import Against
from adump.model.records import DeviceInfo, ExceptionInfo
from adump.report import diff_view
from adump.report.page.answer import answer_data
from adump.report.page.runs import opened
from adump.report.values.beside import beside
from tests.support.dumps import info, normal, write
from tests.support.stack import operator
from tests.support.torch_models import captured

X = torch.from_numpy(normal(0, 4, 4))
MASK = torch.full((4, 4), -torch.inf).triu(1)


def answer(*dumps, **options):
    with opened(adump.diff(*dumps, **options)) as runs:
        return answer_data(runs)


def terminal(result):
    return " ".join(" ".join(diff_view.diff_lines(result)).split())


def early(function):
    """A run that goes on with other work after `function`."""
    return lambda: (function(), [X + at for at in range(9)])


@pytest.mark.parametrize(
    ("function", "headline"),
    [
        (lambda: X.log(), "PASS, but with NaN"),
        (lambda: (X.abs() / 0).sum(), "PASS, but with infinity"),
        (lambda: (X * 0).log().sum(), "PASS, but with infinity"),
        (lambda: (X + MASK).softmax(-1), "PASS"),
        (lambda: (X + MASK).argmax(-1), "PASS"),
    ],
)
def test_final_results_are_searched_even_if_they_are_equal(function, headline):
    dump = captured(early(function))
    for dumps in ([dump], [dump, dump]):
        found = answer(*dumps)
        assert (found["headline"], found["tone"] == "good") == (headline, headline == "PASS")
        assert adump.diff(*dumps).exit_code == 0


def test_a_nan_is_named_beside_unchecked_operators_and_from_statistics():
    nan = np.float32([1, np.nan])
    negated = (info(f"neg{at}", [normal(at, 2)], [-normal(at, 2)], "Neg") for at in range(9))
    found = answer(write("a.h5", info("odd", [], [nan]), *negated), references={"Neg": np.negative})
    assert found["doubts"] == ["a result holds NaN", "1 computing operator went unchecked"]
    dump = captured(early(X.log), mode="statistics")
    assert answer(dump, dump)["headline"] == "PASS, but with NaN"


def test_an_infinite_loss_is_not_blamed_on_a_mask():
    model = torch.nn.Linear(4, 4)

    def train():
        loss = (model(X) + MASK).softmax(-1).sum() + (X * 0).sum().reciprocal()
        loss.isfinite()
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    result = adump.diff(captured(train))
    assert "The loss of training step 0 holds infinity" in terminal(result)
    assert [first.name for first in result.first_nonfinite] == ["reciprocal"]


def test_a_pass_that_proves_nothing_is_not_green():
    x = normal(0, 4)
    a, b = (write(f"{by}.h5", info("op", [], [x * by])) for by in (1, 2))
    assert answer(a, b, atol=100)["doubts"] == ["an all-zero output would have passed too"]
    empty = write("empty.h5", info("op", [], [x[:0]]))
    assert answer(empty, empty)["doubts"] == ["only empty tensors were compared"]
    mixed = write("mixed.h5", info("op", [], [x[:0]]), info("other", [], [x]))
    assert answer(mixed, mixed)["tone"] == "good"
    part = write("part.h5", info("kept", [], [x]), info("other", [], [x]), names="kept")
    assert answer(part, part)["doubts"] == ["the capture was filtered"]
    assert "part.h5 holds only names kept" in terminal(adump.diff(part, part))


def test_a_port_that_only_rounds_is_told_so():
    def run(dtype):
        x = X.to(dtype)
        return captured(lambda: (x * 1001).sin(), f"{dtype}.h5")

    (doubt,) = answer(run(torch.bfloat16), run(torch.float32))["doubts"]
    assert doubt.startswith("rounding has added up")


def test_random_operators_get_advice_that_fits():
    a, b = (captured(lambda: torch.rand(8) + 1, name) for name in ("a.h5", "b.h5"))
    alone, paired = terminal(adump.diff(a)), terminal(adump.diff(a, b))
    assert "same seed" in alone
    assert "--reference" not in alone
    assert "seeded alike" in paired
    assert "--rtol" not in paired


def test_a_masked_result_is_not_said_to_agree():
    x, tril = normal(0, 4, 4), np.tri(4) > 0
    a, b = (write(f"{by}.h5", info("op", [], [np.where(tril, x * by, -1e9)])) for by in (3, 2))
    said = "the results differ: op output 0 is off by 0.5 (relative L2 without its mask"
    assert said in terminal(adump.diff(a, b))
    a, b = (write(f"{by}.h5", info("op", [], [x * by])) for by in (3e4, 2e4))
    assert "is off by 0.5 (relative L2;" in terminal(adump.diff(a, b))


def test_one_changed_element_is_no_unrelated_weight_and_its_map_says_how_it_lies():
    model = torch.nn.Sequential(torch.nn.Linear(4, 16))
    expected = captured(lambda: model(X), "expected.h5")
    model[0].weight.data[3, 1] = 100
    result = adump.diff(captured(lambda: model(X), "one.h5"), expected)
    assert result.first_fault.reason == "0.weight differs from the expected one"
    with opened(result) as runs:
        call = runs.call(runs.row_of(result.first_fault))
        stored, read = (
            beside(runs.job.finder, call, "input 2", against).note
            for against in (Against.REGION, Against.DUMP)
        )
    assert "as it is stored, [16, 4]" in stored
    assert "transposed view that the operator reads, [4, 16]" in read
    model[0].weight.data[:] = torch.from_numpy(normal(1, 16, 4))
    result = adump.diff(captured(lambda: model(X), "all.h5"), expected)
    assert "unrelated" in result.first_fault.reason


def test_the_terminal_shows_an_exceptions_changed_slots():
    blocks = (
        DeviceInfo("args before", 0, 8, b"\7" + bytes(7)),
        DeviceInfo("args after", 0, 8, bytes(8)),
    )
    op = operator("K", "k", [], [], exception=ExceptionInfo(return_code=1), device_infos=blocks)
    said = terminal(adump.diff(adump.Dump("run.h5", "test", [op])))
    assert "changed slot 0: 0000000000000007 became 0000000000000000" in said


def test_plurals():
    assert [*map(plural, ("query", "key", "batch"))] == ["queries", "keys", "batches"]
