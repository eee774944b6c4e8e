from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import adump
from adump.report.html import write_report
from tests.support.dumps import info, normal, put, verdicts, write

X = normal(0, 20, 30)
REFERENCES = {"Scale": lambda x, factor: x * factor}
NAMES = ("Scale", "AllReduceLocal", "HcomAllReduce")


def run(path, errors=None, factors=None, source=X):
    """Two branches of three operators each, which the last one joins."""
    with adump.capture(path, overwrite=True) as recorder:
        ends = []
        for branch, x in enumerate((source, X + 1)):
            for index in range(3 * branch, 3 * branch + 3):
                factor = (factors or {}).get(index, 1.5)
                y = (x * factor * (errors or {}).get(index, 1)).astype("f4")
                put(recorder, f"op{index}", [x], [y], "Scale", factor=factor)
                x = y
            ends.append(x)
        put(recorder, "join", ends, [ends[0] + ends[1]], "Add")
    return path


@pytest.mark.parametrize("references", [None, REFERENCES])
def test_every_independent_fault_in_one_pass(references):
    result = adump.diff(run("a.h5", {1: 1.001, 3: 1.001, 5: 3}), run("e.h5"), references=references)
    assert verdicts(result) == [
        "match",
        "fault",
        "inherited",
        "fault",
        "inherited",
        "fault",
        "inherited",
    ]
    assert [result.ops[index].origin for index in (2, 4, 6)] == [1, 3, 1]
    assert result.ops[6].reason == "the difference in input 0 comes from op 1 (fault)"


def test_a_reference_sees_a_fault_under_a_larger_inherited_error():
    result = adump.diff(run("a.h5", {0: 2, 1: 1.001}), run("e.h5"), references=REFERENCES)
    assert verdicts(result)[:3] == ["fault", "fault", "inherited"]


def test_a_changed_argument_is_named():
    result = adump.diff(run("a.h5", factors={4: 2.0}), run("e.h5"), references=REFERENCES)
    assert result.first_fault.reason == "changed argument: factor is 2.0, expected 1.5"
    assert verdicts(result)[3:] == ["match", "fault", "inherited", "inherited"]


def test_changed_source_data_is_named(cli):
    outcome = cli("diff", run("a.h5", source=X * 2), run("e.h5"))
    assert outcome.code == 1
    assert "changed source data: no recorded operator produced input 0" in outcome.out
    result = adump.diff("a.h5", "e.h5")
    assert (result.first_fault, result.ops[2].origin) == (None, 0)


def test_a_wrong_golden_run_is_named():
    result = adump.diff(run("a.h5"), run("e.h5", {2: 1.1}), references=REFERENCES)
    assert "the expected dump does not" in result.first_fault.reason


def test_rounding_that_a_reference_clears_may_pass_the_tolerance_but_not_grow_without_end():
    def cancelling(path, nudge, offset):
        x = (X + offset).astype("f4")
        y = (x * (1 + nudge * normal(1, 20, 30))).astype("f4")
        return write(
            path, info("a", [x], [y]), info("b", [y], [y - offset], "Sub", c=offset), overwrite=True
        )

    references = {"Sub": lambda y, c: y - c}
    for offset, verdict in ((300, "match"), (30_000, "inherited")):
        sides = cancelling("a.h5", 2e-7, offset), cancelling("e.h5", 0, offset)
        result = adump.diff(*sides, references=references)
        assert (verdicts(result), result.ops[1].ratio > 1) == (["match", verdict], True)
        assert result.passed == (verdict == "match")


def test_an_enclosing_operator_is_not_the_culprit():
    for path, factor in (("a.h5", 3), ("e.h5", 2)):
        inner = adump.record("Inner")(lambda x: x * factor)  # noqa: B023
        with adump.capture(path):
            adump.record("Outer")(lambda x: inner(x) + 1)(X)  # noqa: B023
    result = adump.diff("a.h5", "e.h5")
    assert (verdicts(result), result.first_fault.type) == (["inherited", "fault"], "Inner")


def test_an_input_that_one_run_overwrites():
    for path, spoil in (("a.h5", 1), ("e.h5", 0)):
        x = X.copy()
        with adump.capture(path) as recorder, recorder.op(info("a", [x], [X])):
            x[3] += spoil
    assert adump.diff("a.h5", "e.h5").first_fault.results[1].label == "input 0 after"


def test_unchecked_is_counted_and_fails_only_under_strict(cli):
    run("a.h5")
    result = adump.diff("a.h5", references=REFERENCES)
    assert (result.passed, result.counts["unchecked"]) == (True, 1)
    assert not adump.diff("a.h5", references=REFERENCES, strict=True).passed
    outcome = cli("diff", "a.h5")
    assert (outcome.code, "--reference" in outcome.err) == (2, True)


def test_show_names_producers_and_consumers(cli):
    found = cli("show", run("a.h5"), "op2", "--json").json
    assert found["inputs"][0]["producer"] == {"index": 1, "name": "op1", "tensor": "output 0"}
    assert found["outputs"][0]["consumers"] == [{"index": 6, "name": "join", "tensor": "input 0"}]
    assert "source data" in cli("show", "a.h5", 3).out


def test_a_frame_and_a_progress_report():
    seen = []
    result = adump.diff(
        run("a.h5", {6: 1, 5: 2}), run("e.h5"), progress=lambda *both: seen.append(both)
    )
    assert seen == [(done, 7) for done in range(1, 8)]
    row = result.to_frame().iloc[5]
    assert (row["verdict"], row["explanation"], row["mismatched"]) == (
        "fault",
        "scaled by 2",
        np.int64(600),
    )


def test_a_number_passed_between_operators_carries_its_difference():
    for path, factor in (("a.h5", 3), ("e.h5", 2)):
        with adump.capture(path):
            y = X * factor
            put(adump.current_recorder(), "wrong", [X], [y])
            norm = adump.record("Norm")(lambda y: np.linalg.norm(y))(y)
            adump.record("Divide")(lambda w, n: w / n)(X + 1, norm)
    result = adump.diff("a.h5", "e.h5")
    assert (verdicts(result), result.ops[2].origin) == (["fault", "inherited", "inherited"], 0)


@pytest.mark.parametrize("bias", [(1.03, 0), (1, 0.03)], ids=["scale", "offset"])
def test_a_bias_is_not_put_down_to_rounding(bias):
    for path, nudge, (factor, offset) in (("a.h5", 0.004, bias), ("e.h5", 0, (1, 0))):
        x = (X * (1 + nudge * normal(1, 20, 30).clip(-1, 1))).astype(ml_dtypes.bfloat16)
        y = (x.astype("f4") * factor + offset).astype(x.dtype)
        write(path, info("rounds", [], [x]), info("scales", [x], [y]))
    assert verdicts(adump.diff("a.h5", "e.h5")) == ["match", "fault"]


def test_an_operator_without_data_is_still_named_as_the_origin():
    for path, y in (("a.h5", X + 1), ("e.h5", X * 1.5)):
        write(path, info("first", [X], [y]), info("second", [y], [-y]), tensors="inputs")
    result = adump.diff("a.h5", "e.h5")
    assert (result.passed, result.ops[1].origin) == (False, 0)


def test_a_pass_says_what_it_let_through(cli):
    write("a.h5", info("half", [], [X.astype("f2")])), write("e.h5", info("half", [], [X]))
    assert "float16 against float32: the looser" in cli("diff", "a.h5", "e.h5").out
    assert not adump.compare(np.int32([100_001]), np.float32([100_000])).passed


def test_an_operator_without_outputs_is_compared_on_its_arguments():
    for path, answer in (("a.h5", True), ("e.h5", False)):
        write(path, info("ask", [X], returned=answer), info("next", [X + answer], returned=answer))
    assert verdicts(adump.diff("a.h5", "e.h5")) == ["fault", "inherited"]


def test_a_name_like_a_collectives_does_not_excuse_failing_a_reference():
    for path, factor in (("a.h5", 3), ("e.h5", 2)):
        ops = [info(name, [X + at], [X * factor], name) for at, name in enumerate(NAMES)]
        write(path, *ops)
    result = adump.diff("a.h5", "e.h5", references={"AllReduceLocal": lambda x: (x - 1) * 2})
    assert verdicts(result) == ["fault", "fault", "inherited"]
    assert [op.rule for op in result.ops] == ["same_inputs", "fails_reference", "unseen_inputs"]


def test_a_dump_in_memory_needs_no_file():
    def dump(factor):
        tensors = {"inputs": (adump.Tensor.of(X),), "outputs": (adump.Tensor.of(X * factor),)}
        return adump.Dump(Path("nowhere"), "test", [adump.Operator(0, "Double", "op", **tensors)])

    assert adump.diff(dump(2), references={"Double": lambda x: x * 2}).passed
    with ProcessPoolExecutor(1) as pool:
        result = adump.diff(dump(3), dump(2), executor=pool)
    assert result.first_fault.diagnosis.text == "scaled by 1.5"
    write_report(result, Path("report.html"), overwrite=False)
    assert "scaled by 1.5" in Path("report.html").read_text()


def test_one_missing_operator_does_not_shift_results_that_look_like_masks():
    ops = [info(f"n{i}", [X + i], [X - 1e5 * (i + 1)]) for i in range(6)]
    result = adump.diff(write("a.h5", *ops[:2], *ops[3:]), write("e.h5", *ops))
    assert sorted(verdicts(result)) == ["match"] * 5 + ["unmatched"]


def test_a_result_that_both_runs_hold_is_not_called_lone():
    ops = [info(f"n{i}", [X + i], [X + (i + 1)]) for i in range(5)]
    assert not adump.diff(write("a.h5", *ops[:2], *ops[3:]), write("e.h5", *ops)).lone_results


@pytest.mark.parametrize("wrong", [False, True])
def test_a_run_that_was_cut_short_is_judged_as_far_as_it_got(wrong):
    ops = [info(f"n{i}", [X + i], [X + (i + 1)]) for i in range(8)]
    last = info("n4", [X + 4], [X + 5 + wrong])
    with pytest.raises(ZeroDivisionError), adump.capture("a.h5") as recorder:  # noqa: PT012
        for op in (*ops[:4], last):
            with recorder.op(op):
                pass
        raise ZeroDivisionError
    result = adump.diff("a.h5", write("e.h5", *ops))
    assert verdicts(result) == ["match"] * 4 + ["fault" if wrong else "match"] + ["unmatched"] * 3
    assert not result.passed
