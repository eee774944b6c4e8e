"""Skipping equal pairs changes no result. The oracle is the same diff with every pair judged."""

import random
from unittest import mock

import numpy as np
import pytest

import adump
from adump.model.summary import Summary
from adump.report.diff_view import diff_data, diff_lines
from adump.report.formats import plain
from adump.storage.reader import StoredDump
from tests.support.dumps import flip, info, normal, put, verdicts, write


@adump.record("Scale")
def scale(x, factor, slip):
    return x * factor + slip()


@adump.record("Bump")
def bump(x, slip):
    x += 1 + slip()


@adump.record("Twice")
def twice(x, slip):
    return scale(scale(x, 2.0, slip), 0.5, float)


def program(path, seed, mistakes):
    """Random operators on a few buffers. `mistakes` says what goes wrong at which of them."""
    rng, values = random.Random(seed), [normal(at, 8) for at in range(6)]
    with adump.capture(path, overwrite=True) as recorder:
        for at in range(40):
            source, target, kind = rng.randrange(6), rng.randrange(6), rng.randrange(5)
            mistake = mistakes.get(at)
            slip = Slip(mistake == "value")
            x = values[(source + (mistake == "wiring")) % 6]
            if kind == 0:
                bump(x[:4], slip)
            elif kind == 1:
                values[target] = twice(x, slip) + 0
            elif kind == 2:
                values[target] = normal(100 + at, 8) + 0
                put(recorder, f"load{at}", [], [values[target]], task=(0, at, 1))
            else:
                values[target] = scale(x, 1.5 + (mistake == "argument"), slip)
            if at % 16 == 15:
                recorder.step()


class Slip:
    def __init__(self, wrong):
        self.wrong = wrong

    def __call__(self):
        return float(self.wrong)

    def __repr__(self):
        return "slip"


def everything(*paths, **options):
    result = adump.diff(*paths, **options)
    return (
        [*result.ops, *result.ops[::-7]],
        plain(diff_data(result)),
        list(diff_lines(result, True)),
    )


def judged_one_by_one(*paths, **options):
    with mock.patch.object(StoredDump, "summaries", lambda dump: map(Summary.of, dump.ops)):
        return everything(*paths, **options)


@pytest.mark.parametrize("seed", range(8))
def test_results_are_those_of_judging_every_pair(seed, monkeypatch):
    monkeypatch.setattr("adump.analysis.gathering._MOST_COPIES", 1000 * (seed % 2))
    rng = random.Random(seed)
    kinds = ["value", "value", "wiring", "argument"]
    program("e.h5", seed, {})
    program("a.h5", seed, {rng.randrange(10, 40): kinds[seed % 4] for _ in range(seed % 3)})
    with mock.patch("adump.analysis.schedule.tasks.diagnose", return_value=None):
        assert everything("a.h5", "e.h5") == judged_one_by_one("a.h5", "e.h5")


def many(path, count=300, odd=None, **options):
    def op(at):
        return info(f"op{at}", [normal(at, 4)], [normal(at + 1, 4)], alpha=2 if at == odd else 1)

    return write(path, *map(op, range(count)), **options)


def test_equal_operators_are_not_loaded():
    paths = many("a.h5", 1000), many("e.h5", 1000)
    with (
        mock.patch.object(StoredDump, "load", autospec=True, side_effect=StoredDump.load) as load,
        mock.patch("adump.analysis.diffing._LAST_OPERATORS", 10),
    ):
        assert adump.diff(*paths).counts["match"] == 1000
    assert load.call_count < 100


def test_an_equal_operators_arguments_count():
    result = adump.diff(many("a.h5", odd=77), many("e.h5"))
    assert [op.index for op in result.ops if "alpha" in " ".join((op.reason, *op.notes))] == [77]


@pytest.mark.parametrize("text", [b'"name":"op77"', b'"end","op":77,'])
def test_damage_to_an_equal_operator_is_found(text):
    path = many("a.h5")
    flip(path, path.read_bytes().index(text) + 2)
    result = adump.diff(path, many("e.h5"))
    assert (verdicts(result).count("match"), result.passed) == (299, False)


def test_poison_in_equal_outputs_is_found():
    def run(path):
        with adump.capture(path, poison=True) as recorder:
            for at in range(4):
                out = np.zeros(4, np.float32)
                with recorder.op(info("fill", [normal(at, 4)], [out])):
                    out[: 3 if at == 2 else 4] = at
        return path

    assert verdicts(adump.diff(run("a.h5"), run("e.h5"))) == ["match", "match", "fault", "match"]


def test_equal_runs_still_tell_of_other_outputs_for_equal_inputs():
    ops = [info("op", [normal(at % 3, 4)], [normal(at % 3 + (at == 4), 4)]) for at in range(6)]
    (note,) = adump.diff(write("a.h5", *ops), write("e.h5", *ops)).notes
    assert "other outputs for equal inputs (op 4 and op 1)" in note
