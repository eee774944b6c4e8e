"""`adump precision` on quantised ONNX models, against onnxruntime's own figures."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import quantization

import adump
from tests.support.onnx_models import capture_model, declared, normal, save_model
from tests.support.quantising import OneBatch, debugger_sqnr

FEED = {"x": normal(8, 32)}
WEIGHTS = {f"w{at}": normal(32, 32, seed=at) / 5 for at in range(3)}
WEIGHTS["w1"][0, 0] = 12  # which leaves few steps for the others


@pytest.fixture
def plain():
    nodes, last = [], "x"
    for at in range(3):
        nodes.append(helper.make_node("MatMul", [last, f"w{at}"], [f"m{at}"], f"mm{at}"))
        nodes.append(helper.make_node("Sin", [f"m{at}"], [last := f"s{at}"], f"sin{at}"))
    save_model(nodes, [declared("x", FEED["x"])], WEIGHTS, path="f.onnx")
    model = onnx.load("f.onnx")
    model.graph.output[0].CopyFrom(declared(last, FEED["x"]))
    onnx.save(model, "f.onnx")
    return capture_model("f.onnx", FEED)


def sqnr_of(plain):
    frame = adump.precision(capture_model("q.onnx", FEED), plain, tensors=True)
    return {(r.kind, r.name): (r.sqnr_db, r.expected_sqnr_db) for r in frame.itertuples()}


def decibels(actual, exact):
    return 20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(actual - exact))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_sqnr_is_that_of_the_debugger(plain, per_channel, form):
    for path, used in (("qdq.onnx", quantization.QuantFormat.QDQ), ("q.onnx", form)):
        quantization.quantize_static("f.onnx", path, OneBatch(FEED), used, ["MatMul"], per_channel)
    expected, found = debugger_sqnr("f.onnx", "qdq.onnx", FEED), sqnr_of(plain)
    assert len(expected) == 9
    for key, (own, whole) in expected.items():
        assert found[key][1] == pytest.approx(whole, abs=0.02), key
        # A product of integers never has the value that it rounds.
        if form is quantization.QuantFormat.QDQ or key[1][0] != "m":
            assert found[key][0] == pytest.approx(own, abs=0.02), key


def test_the_advice_holds_when_the_model_is_quantised_again(plain, cli):
    def quantised(**options):
        quantization.quantize_dynamic("f.onnx", "q.onnx", **options)
        got, due = (onnxruntime.InferenceSession(f"{k}.onnx").run(None, FEED)[0] for k in "qf")
        return 10 ** (-decibels(got, due) / 20)

    before, dump = quantised(), capture_model("q.onnx", FEED)
    found = adump.precision(dump, plain, max_error=0.05).attrs
    assert found["error"] == pytest.approx(before, 1e-3)
    assert found["keep"] == ["mm1"]
    assert quantised(nodes_to_exclude=found["keep"]) == pytest.approx(found["error_if_kept"], 0.2)
    assert "w1 of mm1" in cli("precision", dump, plain).out
    assert "give the float model's dump too" in cli("precision", dump).out


def test_weights_that_are_packed_in_four_bits(plain):
    codes = np.clip(np.round(WEIGHTS["w0"] / 0.1), -8, 7).astype(int).T + 8
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).astype("u1").reshape(32, 1, 16)
    sizes = {"K": 32, "N": 32, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    node = helper.make_node("MatMulNBits", ["x", "w0_Q4", "scales"], ["m0"], "mm0", **sizes)
    constants = {"w0_Q4": packed, "scales": np.full(32, 0.1, "f4")}
    save_model([node], [declared("x", FEED["x"])], constants, 21, "q.onnx", ["com.microsoft"])
    due = decibels((codes.T - 8) * 0.1, WEIGHTS["w0"])
    assert sqnr_of(plain)["weight", "w0"][0] == pytest.approx(due, abs=0.01)


def test_an_addition_is_wide_only_with_the_product_whose_input_it_shares():
    nodes = [
        helper.make_node("Exp", ["x"], ["spread"], "exp"),
        helper.make_node("MatMul", ["spread", "w"], ["small"], "mm"),
        helper.make_node("Add", ["spread", "small"], ["y"], "add"),
    ]
    save_model(nodes, [declared("x", FEED["x"])], {"w": WEIGHTS["w0"] / 100}, path="f.onnx")
    quantization.quantize_static(
        "f.onnx", "q.onnx", OneBatch(FEED), op_types_to_quantize=["MatMul"]
    )
    dumps = (capture_model(f"{name}.onnx", FEED) for name in "qf")
    frame = adump.precision(*dumps, max_error=1e-3).set_index("module")
    assert frame.effect["mm"] < 1e-3 < frame.effect["add"]
    assert frame.attrs["keep"] == ["mm", "add"]
