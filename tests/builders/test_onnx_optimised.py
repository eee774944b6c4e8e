"""The run with the optimiser on is recorded, and a wrong rewrite is a fault that names its node."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import adump
from adump.builders.onnx import optimised
from tests.support.onnx_models import WRONG_PASS, capture_model, normal, optimise_instead, parsed
from tests.support.quantising import OneBatch

pytestmark = pytest.mark.usefixtures("verdicts_only")

FEED = {"x": normal(8, 8), "w": normal(8, 8, seed=1), "b": normal(8)}
SIGNATURE = "(float[8, 8] x, float[8, 8] w, float[8] b) => (float[8, 8] z) "
LINEAR = "{ t = Identity(x) m = MatMul(t, w) y = Add(m, b) z = Softmax(y) }"


def rewritten(monkeypatch, body, wrong, feed=FEED, signature=SIGNATURE, **how):
    optimise_instead(monkeypatch, parsed(signature + wrong, "wrong.onnx"))
    return capture_model(parsed(signature + body), feed, **how)


def gemm(attributes):
    return f"{{ [fusion] y = Gemm<{attributes}>(x, w, b) z = Softmax(y) }}"


def test_a_transpose_that_moves_nothing_before_a_product():
    """onnxruntime 1.27 fuses these into a Gemm that transposes. 1.32 does not."""
    model = parsed(SIGNATURE + LINEAR.replace("Identity", "Transpose<perm = [0, 1]>"))
    given = onnxruntime.InferenceSession(model).run(None, FEED)[0]
    scores = np.exp(FEED["x"] @ FEED["w"] + FEED["b"])
    is_right = np.allclose(given, scores / scores.sum(1, keepdims=True), atol=1e-5)
    result = adump.diff(path := capture_model(model, FEED), strict=True)
    assert result.passed == is_right
    assert all("GemmTransposeFusion" in fault.reason for fault in result.faults)
    with adump.open(path) as dump:
        assert [op.type for op in dump.ops] == ["Transpose", "MatMul", "Add", "Softmax"]
        assert np.array_equal(dump.ops[-1].workspaces[-1].numpy(), given)


def test_an_integer_division_that_is_fused_as_if_it_were_exact():
    """onnxruntime 1.32 turns 1 / x * z into z / x."""
    feed = {"x": np.array([2, 3]), "z": np.array([7, 8])}
    model = parsed("""(int64[2] x, int64[2] z) => (int64[2] y) <int64 one = {1}>
        { d = Div(one, x) y = Mul(d, z) }""")
    is_wrong = onnxruntime.InferenceSession(model).run(None, feed)[0].any()
    faults = adump.diff(capture_model(model, feed)).faults
    assert ["in place of Div, Mul" in fault.reason for fault in faults] == [True] * int(is_wrong)


def test_a_wrong_rewrite_names_the_fused_node_and_the_pass(monkeypatch, cli):
    path = rewritten(monkeypatch, LINEAR, gemm("transA = 1"))
    (fault,) = adump.diff(path).faults
    assert (fault.name, fault.rule, fault.against) == ("y", "wrong_when_optimised", "optimised")
    assert "Gemm 'fusion' (alpha=1, beta=1, transA=1" in fault.reason
    assert "in place of Identity, MatMul, Add" in fault.reason
    assert f"without the pass {WRONG_PASS} " in fault.reason
    assert cli("convert", path, "--op", fault.index, "-o", "case.h5").code == 0
    assert adump.diff("case.h5").first_fault.reason == fault.reason
    compared = cli("show", path, fault.index, "--expected", path, "--json").json["compared"][0]
    assert compared["against"] == "optimised"
    assert any(element["outside"] for element in compared["elements"])
    # Its nodes equal those of a right run bit for bit, which must not hide it.
    assert not adump.diff(path, capture_model("model.onnx", FEED, optimised="off")).passed


@pytest.mark.parametrize(("alpha", "passes"), [("1.0", True), ("1.00005", False)])
def test_a_rewrite_is_held_to_rounding(monkeypatch, alpha, passes):
    assert adump.diff(rewritten(monkeypatch, LINEAR, gemm(f"alpha = {alpha}"))).passed == passes


def test_another_order_of_a_sum_that_cancels_is_no_fault(monkeypatch):
    feed = FEED | {"w": FEED["w"] * 1e4}
    body = "{ s = Add(x, w) d = Sub(s, w) z = Add(d, b) }"
    path = rewritten(monkeypatch, body, "{ z = Add(x, b) }", feed)
    assert adump.diff(path, strict=True).passed


def test_a_name_that_the_optimiser_gives_to_another_value_is_no_fault(monkeypatch):
    body = "{ m = Mul(x, w) t = Transpose(m) z = Neg(t) }"
    other = "{ n = Neg(w) m = Mul(x, n) z = Transpose(m) }"
    assert adump.diff(rewritten(monkeypatch, body, other), strict=True).passed


def test_a_stretch_runs_on_past_a_value_that_only_branches_off_it(monkeypatch):
    """The optimised graph keeps `s` in float32 for the subtraction, and in float16 for its user."""
    feed = {"x": FEED["x"].astype("f2"), "w": (FEED["w"] * 100).astype("f2")}
    signature = "(float16[8, 8] x, float16[8, 8] w) => (float16[8, 8] s, float16[8, 8] z) "
    wide = """{ a = Cast<to = 1>(x) b = Cast<to = 1>(w) c = Add(a, b) s = Cast<to = 10>(c)
        d = Sub(c, b) z = Cast<to = 10>(d) }"""
    path = rewritten(monkeypatch, "{ s = Add(x, w) z = Sub(s, w) }", wide, feed, signature)
    assert adump.diff(path, strict=True).passed


def test_an_output_that_is_folded_wrongly(monkeypatch):
    signature = "(float[8] b) => (float[8] y, float[2] z) <float[2] k = {1, 2}> "
    body = "{ y = Neg(b) z = Mul(k, k) }"
    wrong = "{ y = Neg(b) z = Add(k, k) }"
    path = rewritten(monkeypatch, body, wrong, {"b": FEED["b"]}, signature)
    assert [op.name for op in adump.diff(path).faults] == ["z"]


def test_a_wrong_rewrite_inside_a_branch(monkeypatch):
    def branching(nodes):
        return f"""{{ s = ReduceMax<keepdims = 0>(b) c = Cast<to = 9>(s)
            z = If(c) <then_branch = p () => (float[8, 8] y) {{ {nodes} }},
                       else_branch = q () => (float[8, 8] n) {{ n = Neg(x) }}> }}"""

    right, wrong = "m = MatMul(x, w) y = Add(m, b)", "y = Gemm<transB = 1>(x, w, b)"
    result = adump.diff(rewritten(monkeypatch, branching(right), branching(wrong)))
    assert [(op.type, op.parent) for op in result.faults] == [("Add", 2)]


def test_a_session_that_is_wrong_though_each_node_is_right(monkeypatch):
    outputs_of = optimised.outputs_of
    monkeypatch.setattr(optimised, "outputs_of", lambda *a: {"z": outputs_of(*a)["z"] * 1.001})
    (fault,) = adump.diff(capture_model(parsed(SIGNATURE + LINEAR), FEED)).faults
    assert fault.name == "z"
    assert "no single node" in fault.reason


def test_a_model_that_fails_only_with_the_optimiser_on(monkeypatch):
    with pytest.warns(adump.AdumpWarning, match=f"fails with the optimiser on.*{WRONG_PASS}"):
        path = rewritten(monkeypatch, LINEAR, "{ z = Abacus(x) }")
    assert [(op.type, op.verdict) for op in adump.diff(path).faults] == [
        ("InferenceSession", "failed")
    ]


def test_random_values_raise_no_alarm():
    body = "{ r = RandomNormalLike(x) m = MatMul(r, w) z = Add(m, b) }"
    result = adump.diff(capture_model(parsed(SIGNATURE + body), FEED))
    assert [op.verdict for op in result.ops] == ["unchecked", "match", "match"]


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.5, False)])
def test_quantised_nodes_may_differ_by_their_steps(monkeypatch, factor, passes):
    feed = {"x": normal(32, 8)}
    for name, scale in (("wrong", factor), ("right", 1)):
        weights = ", ".join(map(str, (FEED["w"] * scale).flat))
        parsed(f"""(float[32, 8] x) => (float[32, 8] z) <float[8, 8] w = {{{weights}}}>
            {{ m = MatMul(x, w) s = Sigmoid(m) z = MatMul(s, w) }}""")
        model = onnx.load("model.onnx")
        quantization.quantize_static(model, f"{name}.onnx", OneBatch(feed), reduce_range=True)
    optimise_instead(monkeypatch, "wrong.onnx")
    assert adump.diff(capture_model("right.onnx", feed)).passed == passes


def test_the_option_adds_the_optimised_graphs_nodes_or_skips_the_run(monkeypatch, cli):
    rewritten(monkeypatch, LINEAR, gemm("transA = 1"))
    for choice in ("nodes", "off"):
        assert cli("run", "model.onnx", "--optimised", choice, "-o", f"{choice}.h5").code == 0
    result = adump.diff("nodes.h5")
    assert [op.name for op in result.ops[4:]] == ["optimised/fusion", "optimised/z"]
    assert [op.name for op in result.faults] == ["y"]
    assert adump.diff("off.h5").passed


def test_a_fused_norm_may_add_up_its_mean_in_another_order(monkeypatch):
    """Here it is in strict order, past an outlier such as transformers have."""
    x = normal(16, 2048) * 0.01
    x[:, 0], x[:, -1] = 40, -40
    signature = "(float[16, 2048] x, float[2048] w) => (float[16, 2048] y) "
    in_order = """<int64 axis = {1}, int64 last = {2047}, float n = {2048}, int64[1] axes = {1}> {
        sums = CumSum(x, axis) total = Gather<axis = 1>(sums, last) column = Unsqueeze(total, axes)
        mean = Div(column, n) centred = Sub(x, mean) squares = Mul(centred, centred)
        variance = ReduceMean(squares, axes) deviation = Sqrt(variance)
        y = Div(centred, deviation) }"""
    feed = {"x": x, "w": np.ones(2048, np.float32)}
    path = rewritten(
        monkeypatch, "{ y = LayerNormalization<epsilon = 0.0>(x, w) }", in_order, feed, signature
    )
    assert adump.diff(path, strict=True).passed
