"""The nodes in If, Loop and Scan are operators, and so is the node around them."""

import numpy as np
import pytest

import adump
from tests.support.onnx_models import capture_model, normal, parsed, spoil

pytestmark = pytest.mark.usefixtures("verdicts_only")

X = normal(3, 4)
IF = """(bool c, float[3, 4] x) => (float[3, 4] y) {
    y = If(c) <then_branch = a () => (float[3, 4] n) { n = Neg(x) },
               else_branch = b () => (float[3, 4] p) { p = Abs(x) }>
}"""
LOOP = """(int64 n, float[3, 4] x) => (float[3, 4] y, float[k, 3, 4] all) <int64 two = {2}> {
    y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[3, 4] v)
            => (bool more, float[3, 4] next, float[3, 4] row) {
        more = Less(i, two)
        next = Mul(v, x)
        row = Neg(next)
    }>
}"""


def judged(model, inputs):
    path = capture_model(parsed(model), inputs)
    return path, adump.diff(path, strict=True)


@pytest.mark.parametrize(("condition", "inner"), [(True, "Neg"), (False, "Abs")])
def test_the_branch_that_ran(condition, inner):
    path, result = judged(IF, {"c": condition, "x": X})
    assert [(op.type, op.parent) for op in result.ops] == [("If", None), (inner, 0)]
    assert result.passed
    with adump.open(path) as dump:
        assert [tensor.name for tensor in dump.ops[0].inputs] == ["c", "x"]


@pytest.mark.parametrize(("count", "iterations"), [(0, 0), (2, 2), (9, 3)])
def test_a_loop_ends_by_its_count_or_its_condition(count, iterations):
    path, result = judged(LOOP, {"n": count, "x": X})
    assert [op.name for op in result.ops if op.type == "Mul"] == [
        f"next[{at}]" for at in range(iterations)
    ]
    assert result.passed
    with adump.open(path) as dump:
        np.testing.assert_allclose(dump.ops[0].outputs[0].numpy(), X ** (iterations + 1), 1e-6)


def test_a_wrong_node_in_a_loop_is_the_fault(monkeypatch):
    spoil(monkeypatch, "Neg", lambda y, _: y * 1.001)
    _, result = judged(LOOP, {"n": 2, "x": X})
    assert [op.name for op in result.faults] == ["row[0]", "row[1]"]
    assert result.ops[0].verdict == "inherited"


def test_a_loop_that_stops_early_is_a_fault(monkeypatch):
    spoil(monkeypatch, "Loop", lambda y, _: y / X)
    assert [op.type for op in judged(LOOP, {"n": 2, "x": X})[1].faults] == ["Loop"]


def test_a_scan_backwards_along_another_axis():
    path, result = judged(
        """(float[3] s, float[3, 4] x) => (float[3] total, float[3, 4] sums) {
        total, sums = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[3] a, float[3] v) => (float[3] c, float[3] d) {
                c = Add(a, v)
                d = Identity(c)
            }>
        }""",
        {"s": np.zeros(3, "f4"), "x": X},
    )
    assert (result.passed, len(result.ops)) == (True, 9)
    with adump.open(path) as dump:
        unrolled = dump.ops[0].workspaces[1].numpy()
    np.testing.assert_allclose(unrolled, X[:, ::-1].cumsum(1)[:, ::-1], atol=1e-6)


def test_a_branch_in_a_loop_that_fills_a_sequence():
    _, result = judged(
        """(int64 n, float[3, 4] x) => (float[k, 4] y) <int64 one = {1}> {
        empty = SequenceEmpty()
        full = Loop(n, "", empty) <body = b (int64 i, bool c, seq(float[3, 4]) s)
                => (bool more, seq(float[3, 4]) t) {
            more = Identity(c)
            first = Less(i, one)
            item = If(first) <then_branch = p () => (float[3, 4] e) { e = Exp(x) },
                              else_branch = q () => (float[3, 4] g) { g = Tanh(x) }>
            t = SequenceInsert(s, item)
        }>
        y = ConcatFromSequence<axis = 0>(full)
        }""",
        {"n": 2, "x": X},
    )
    verdicts = {op.name: op.verdict for op in result.ops}
    assert [verdicts[name] for name in ("full", "e[0]", "g[1]", "item[1]", "y")] == ["match"] * 5


def test_a_node_that_fails_in_a_loop_is_named():
    model = LOOP.replace("Neg(next)", "Gather(next, far)").replace(
        "<int64", "<int64[3] far = {0, 1, 7}, int64"
    )
    with pytest.raises(adump.AdumpError, match=r"stopped at node 'row\[0\]' \(Gather\)"):
        judged(model, {"n": 2, "x": X})
