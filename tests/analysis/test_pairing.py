import random
from pathlib import Path

import numpy as np
import pytest

import adump
from adump.analysis.pair.alignment import align
from adump.model.info import TensorDetails, TensorInfo, call_info
from tests.support.dumps import info, normal, put, verdicts, write


def op(name, op_type, size, seed=0):
    return info(name, [normal(seed, size)], [normal(seed + 1, size)], op_type)


def pairs(actual, expected, **options):
    result = adump.diff(write("a.h5", *actual), write("e.h5", *expected), **options)
    return [(found.index, found.expected_index, found.paired_by) for found in result.ops]


def longest_common(a, b):
    row = [0] * (len(b) + 1)
    for item in a:
        before = row[:]
        for j, other in enumerate(b):
            row[j + 1] = before[j] + 1 if item == other else max(before[j + 1], row[j])
    return row[-1]


def test_alignment_is_a_longest_common_subsequence():
    rng = random.Random(0)
    for _ in range(300):
        a, b = (rng.choices("abcd", k=rng.randrange(25)) for _ in range(2))
        found = align(a, b)
        assert all(a[i] == b[j] for i, j in found)
        assert all(sorted(set(side)) == list(side) for side in zip(*found, strict=True))
        assert len(found) == longest_common(a, b)


def test_alignment_keeps_its_place_in_a_long_repetitive_run():
    rng = random.Random(1)
    expected = [(n % 24, n) for n in range(20_000)]
    actual = []
    for item in expected:
        actual += [(rng.randrange(24), None)] * (rng.random() < 0.005) + [item] * (
            rng.random() > 0.005
        )
    found = align(*([kind for kind, _ in side] for side in (actual, expected)))
    right = sum(actual[i] == expected[j] for i, j in found)
    assert right > 0.998 * sum(n is not None for _, n in actual)


def test_inserted_removed_and_renamed():
    expected = [
        op("a", "A", 1),
        op("gone", "G", 2),
        op("b", "B", 3),
        op("old", "C", 4),
        op("e", "E", 5),
    ]
    actual = [
        op("a", "A", 1),
        op("b", "B", 3),
        op("extra", "X", 9),
        op("new", "C", 4, 7),
        op("e", "E", 5),
    ]
    assert pairs(actual, expected) == [
        (0, 0, "name"),
        (None, 1, ""),
        (1, 2, "name"),
        (2, None, ""),
        (3, 3, "type and shapes"),
        (4, 4, "name"),
    ]


def test_one_name_many_times():
    expected = [op("add", "Add", 4, seed) for seed in range(6)]
    found = pairs(expected[:2] + expected[3:], expected)
    assert [pair[:2] for pair in found] == [(0, 0), (1, 1), (None, 2), (2, 3), (3, 4), (4, 5)]


def test_an_extra_call_does_not_renumber_msprobes_partners():
    def calls(sizes):
        return [op(f"F.relu.{n}.forward", "F.relu", size) for n, size in enumerate(sizes)]

    assert [pair[1] for pair in pairs(calls([1, 9, 2, 3]), calls([1, 2, 3]))] == [0, None, 1, 2]


def test_a_fused_operator_is_held_against_the_last_it_replaces(cli):
    x, y = normal(0, 4), normal(1, 6)
    ends = op("first", "A", 1), op("last", "A", 2)
    expected = [
        ends[0],
        info("conv", [x], [y], "Conv"),
        info("relu", [y], [abs(y)], "Relu"),
        ends[1],
    ]
    actual = [ends[0], info("both", [x], [abs(y) * np.float32(1.000001)], "ConvRelu"), ends[1]]
    assert pairs(actual, expected)[1:3] == [(None, 1, ""), (1, 2, "place and shapes")]
    outcome = cli("diff", "a.h5", "e.h5")
    assert outcome.code == 0
    assert "judged by the growth of its error" in outcome.out
    assert cli("diff", "a.h5", "e.h5", "--strict").code == 1
    assert "2 by name, 1 by place and shapes" in outcome.out


def test_steps_pair_with_their_own():
    for path, steps in (
        ("a.h5", (1, 2)),
        ("e.h5", (0, 1, 2)),
        ("one.h5", (5,)),
        ("other.h5", (6,)),
    ):
        with adump.capture(path) as recorder:
            for step in steps:
                recorder.step(step)
                put(recorder, "op", [], [np.array(min(step, 5))])
    assert verdicts(adump.diff("a.h5", "e.h5")) == ["unmatched", "match", "match"]
    assert adump.diff("one.h5", "other.h5").passed


def test_no_operator_in_common_is_never_a_pass(cli):
    write("a.h5", op("a", "Add", 4)), write("e.h5", op("b", "Mul", 4))
    outcome = cli("diff", "a.h5", "e.h5")
    assert outcome.code == 2
    assert "no operator in common" in outcome.err
    assert not adump.diff("a.h5", "e.h5").passed


def test_an_output_on_one_side_only(cli):
    x = normal(0, 3)
    write("a.h5", info("a", [], [x])), write("e.h5", info("a", [], [x, x]))
    for sides, word in ((("a.h5", "e.h5"), "missing"), (("e.h5", "a.h5"), "not expected")):
        outcome = cli("diff", *sides)
        assert outcome.code == 1
        assert f"output 1   float32 [3]   {word}" in outcome.out


RULES = """
ignore = ["debug/*"]
[pairs]
"ours" = "theirs"
[tolerances."soft.*"]
rtol = 0.02
"""


@pytest.mark.parametrize("spelling", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")])
def test_a_rules_file(spelling):
    x = normal(0, 50)
    Path("rules.toml").write_bytes(spelling(RULES).encode())
    write("a.h5", info("debug/1"), info("soft.max", [], [x * 1.01]), info("ours", [x], [x], "A"))
    write("e.h5", info("theirs", [], [x], "B"), info("soft.max", [], [x]))
    result = adump.diff("a.h5", "e.h5", rules="rules.toml")
    assert (result.passed, result.ignored, result.ops[1].paired_by) == (True, 1, "the rules file")
    assert adump.diff("a.h5", "e.h5").first_fault.name == "soft.max"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[Pairs]", "Did you mean 'pairs'"),
        (b"[pairs]\nours = 'a'", "pairs 'ours', which is not in a.h5"),
        (b"[pairs]\na.b = 'a'", "must be"),
        (b"[tolerances.a]\nrtol = '1'", "rtol is '1'"),
        (b"[tolerances.a.b]\nrtol = 1", "in quotes"),
        (b"ignore = 3", "ignore is 3"),
        (b"ignore = [", "not a valid rules file"),
        ("ignore = []".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_rules_file(cli, content, words):
    Path("rules.toml").write_bytes(content)
    outcome = cli("diff", write("a.h5", op("a", "A", 1)), "a.h5", "--rules", "rules.toml")
    assert (outcome.code, "rules.toml" in outcome.err, words in outcome.err) == (2, True, True)


def test_plain_arrays(cli):
    x = normal(0, 4, 6).astype("f2")
    x.tofile("out.bin"), np.save("golden.npy", x), np.save("wrong.npy", x.T)
    assert cli("diff", "out.bin", "golden.npy", "--dtype", "float16").code == 0
    assert "transposed" in cli("diff", "out.bin", "wrong.npy", "--dtype", "float16").out
    assert cli("diff", write("a.h5", info("kernel", [x], [x])), "golden.npy").code == 0


@pytest.mark.parametrize(
    ("batches", "problems"),
    [((7, 1), []), ((1, 1), []), ((1, 2), ["step 1 is missing from the actual run"])],
)
def test_a_warm_up_is_no_missing_step(batches, problems):
    for path, inputs in (("a.h5", [1]), ("e.h5", batches)):
        with adump.capture(path) as recorder:
            for x in inputs:
                put(recorder, "op", [normal(x, 4)], [normal(x, 4) * 2])
                recorder.step()
    result = adump.diff("a.h5", "e.h5")
    assert (result.problems, result.passed) == (problems, not problems)


@pytest.mark.parametrize(
    ("mode", "gain", "verdict"),
    [("full", 1, "inherited"), ("statistics", 1, "inherited"), ("full", 1e4, "fault")],
)
def test_an_error_where_zeros_are_expected_need_not_have_grown(mode, gain, verdict):
    for path, x in (("a.h5", np.float32([-1, 0.5])), ("e.h5", np.float32([-1, -0.5]))):
        write(path, info("make", [], [x]), info("relu", [x], [x.clip(0) * gain]), mode=mode)
    assert verdicts(adump.diff("a.h5", "e.h5")) == ["fault", verdict]


def test_what_lay_in_an_uninitialised_buffer_pairs_nothing():
    def run(path, garbage):
        with adump.capture(path) as recorder:
            for at, value in enumerate(garbage):
                details = TensorDetails(attrs={"uninitialised": True})
                tensors = [
                    TensorInfo(normal(0, 2), adump.TensorType.INPUT),
                    TensorInfo(np.float32([value]), adump.TensorType.INPUT, details=details),
                    TensorInfo(normal(at + 1, 2), adump.TensorType.OUTPUT),
                ]
                with recorder.op(call_info("Fill", "fill", tensors, {})):
                    pass
        return path

    result = adump.diff(run("a.h5", [1, 2]), run("e.h5", [2, 3]))
    assert ([op.expected_index for op in result.ops], result.passed) == ([0, 1], True)
