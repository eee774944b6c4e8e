import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import adump
from adump.builders.onnx.capture import OnnxRun
from tests.support.onnx_models import (
    BLOCK_INPUTS,
    capture_model,
    capture_node,
    declared,
    save_block,
    save_model,
)

X = np.arange(6, dtype="f4").reshape(2, 3) - 2


def last_output(path):
    with adump.open(path) as dump:
        return dump.ops[-1].outputs[0].numpy()


def verdicts(path):
    return [(op.type, str(op.verdict)) for op in adump.diff(path).ops]


def test_every_node_is_an_operator_and_the_result_is_onnxruntimes_own():
    model = save_block()
    with adump.open(capture_model(model, BLOCK_INPUTS, provider="cpu")) as dump:
        assert [op.type for op in dump.ops] == [n.op_type for n in onnx.load(model).graph.node]
        norm = dump.op("/block.0/norm/LayerNormalization")
        assert (norm.module, norm.call_site) == ("block.0.norm", None)
        assert norm.attrs == {"epsilon": pytest.approx(1e-5)}
        assert [tensor.name for tensor in norm.inputs] == ["embedded", "gain", "bias"]
        assert norm.inputs[0].digest == dump.ops[0].outputs[0].digest
        assert dump.metadata["onnx"]["provider"] == "CPUExecutionProvider"
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        whole = session.run(None, BLOCK_INPUTS)[0]
        np.testing.assert_allclose(dump.ops[-1].outputs[0].numpy(), whole, atol=1e-5)


def test_seeded_inputs_follow_the_seed_and_the_dimensions():
    model = save_block()
    first, again, other = (
        last_output(capture_model(model, seed=seed, batch=3, tokens=8)) for seed in (1, 1, 2)
    )
    assert first.shape == (3, 4, 12, 32)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_an_open_dimension_is_one_and_says_so():
    with pytest.warns(adump.AdumpWarning, match="length 1 is used for batch; .*--dim"):
        assert last_output(capture_model(save_block(), tokens=8)).shape[0] == 1


def test_a_missing_input_is_seeded_at_the_lengths_of_the_given_ones():
    inputs = [declared(name, X, ["n", 3]) for name in "ab"]
    model = save_model([make_node("Add", ["a", "b"], ["y"])], inputs)
    with pytest.warns(adump.AdumpWarning, match="lacks b"):
        path = capture_model(model, {"a": X})
    with adump.open(path) as dump:
        assert dump.ops[0].inputs[1].shape == (2, 3)


def test_a_lone_input_may_be_a_npy_file_in_any_byte_or_memory_order():
    np.save("x.npy", np.asfortranarray(X.astype(">f4")))
    model = save_model([make_node("Neg", ["x"], ["y"])], [declared("x", X)])
    assert np.array_equal(last_output(capture_model(model, Path("x.npy"))), -X)


def test_an_input_overrides_its_initializer():
    model = save_model([make_node("Neg", ["x"], ["y"])], [declared("x", X)], {"x": X})
    assert np.array_equal(last_output(capture_model(model)), -X)
    assert np.array_equal(last_output(capture_model(model, {"x": X + 1})), -X - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {"idz": BLOCK_INPUTS["ids"]}}, "no input of model.onnx. Did you mean 'ids'"),
        ({"inputs": {"ids": X}}, "is float32, but must be saved as int64"),
        ({"inputs": {"ids": np.arange(3)}}, r"shape \[3\], but must have \[batch, tokens\]"),
        ({"inputs": BLOCK_INPUTS, "batch": 5}, r"must have \[5, tokens\]"),
        ({"inputs": {"ids": np.array([{}])}}, "not a whole .npz file of plain arrays"),
        ({"inputs": Path("model.onnx")}, "not a whole .npz file"),
        ({"inputs": Path("absent.npz")}, "absent.npz cannot be read: No such file"),
        ({"provider": "Abacus"}, "no provider 'Abacus', only .*CPUExecutionProvider"),
        ({"bach": 2}, "no dimension 'bach': its own are batch, tokens"),
        ({"batch": -1}, "the dimension batch is -1"),
        ({"batch": 10**6, "tokens": 10**6}, r"at most 2\^30 elements"),
        ({"seed": -1}, "the seed is -1"),
    ],
)
def test_bad_input_is_refused_before_there_is_a_dump(arguments, message):
    with pytest.raises(adump.AdumpError, match=message):
        capture_model(save_block(), **arguments)
    assert not list(Path().glob("*.h5"))


def test_a_bad_model_is_refused():
    Path("cut.onnx").write_bytes(save_block().read_bytes()[:500])
    Path("empty.onnx").touch()
    save_model([make_node("Abacus", ["x"], ["y"])], [declared("x", X)], path="unknown.onnx")
    for name, message in {
        "cut": "not an ONNX model, or is cut short",
        "empty": "has no nodes",
        "absent": "cannot be read",
        "unknown": "onnxruntime cannot load unknown.onnx: .*Abacus",
    }.items():
        with pytest.raises(adump.AdumpError, match=message):
            capture_model(f"{name}.onnx")


def test_a_missing_extra_is_one_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(adump.AdumpError, match=r"needs onnxruntime: pip install 'adump\[onnx\]'"):
        OnnxRun(Path("model.onnx"), None, None, 0, {})


def test_a_node_that_fails_is_in_the_dump_with_its_inputs():
    with pytest.raises(adump.AdumpError, match=r"stopped at node '/embed/Gather'.*idx=99"):
        capture_model(save_block(), {"ids": np.array([[99]])})
    with adump.open(next(Path().glob("*.h5"))) as dump:
        (op,) = dump.ops
        assert (op.status, op.inputs[1].numpy().item()) == ("failed", 99)


def test_weights_in_an_external_file_and_another_folder():
    Path("models").mkdir()
    inside = last_output(capture_model(save_block(), BLOCK_INPUTS))
    onnx.save(onnx.load("model.onnx"), "models/m.onnx", save_as_external_data=True, location="w")
    path = capture_model("models/m.onnx", BLOCK_INPUTS)
    Path("models/w").unlink()
    assert np.array_equal(last_output(path), inside)
    assert adump.diff(path, strict=True).passed
    with pytest.raises(adump.AdumpError, match="cannot load"):
        capture_model("models/m.onnx", BLOCK_INPUTS)


def test_nodes_out_of_order_functions_constants_and_sequences():
    body = [make_node("Add", ["a", "a"], ["b"])]
    twice = helper.make_function("my", "Twice", ["a"], ["b"], body, [helper.make_opsetid("", 21)])
    nodes = [
        make_node("SequenceAt", ["rows", "one"], ["row"]),
        make_node("SplitToSequence", ["x"], ["rows"]),
        make_node("Constant", [], ["one"], value=onnx.numpy_helper.from_array(np.array(1))),
        make_node("Twice", ["row"], ["y"], domain="my"),
    ]
    path = capture_model(
        save_model(nodes, [declared("x", X)], domains=["my"], functions=[twice]), {"x": X}
    )
    assert np.array_equal(last_output(path), 2 * X[1:])
    order = ["SplitToSequence", "Constant", "SequenceAt", "Add"]
    assert verdicts(path) == [(name, "match") for name in order]


def test_a_sparse_initializer_is_recorded_dense():
    model = onnx.load(save_model([make_node("Add", ["x", "s"], ["y"])], [declared("x", X)]))
    values = helper.make_tensor("s", TensorProto.FLOAT, [1], [7])
    places = helper.make_tensor("", TensorProto.INT64, [1, 2], [1, 2])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    onnx.save(model, "model.onnx")
    added = last_output(capture_model("model.onnx", {"x": X})) - X
    assert added.tolist() == [[0, 0, 0], [0, 0, 7]]


def test_the_dynamo_exporters_nodes_get_their_module():
    nodes = [make_node("Neg", ["x"], ["a"], "node_neg"), make_node("Abs", ["a"], ["y"], "node_abs")]
    scopes = "['', 'layers.0', 'layers.0.mlp', 'neg']", "['', 'abs_1']"
    for node, value in zip(nodes, scopes, strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=value)
    with adump.open(capture_model(save_model(nodes, [declared("x", X)]))) as dump:
        assert [op.module for op in dump.ops] == ["layers.0.mlp", ""]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int4"])
def test_types_that_numpy_lacks_pass_between_nodes(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    nodes = [
        make_node("Cast", ["x"], ["narrow"], to=helper.np_dtype_to_tensor_dtype(dtype)),
        make_node("Cast", ["narrow"], ["y"], to=TensorProto.FLOAT),
    ]
    path = capture_model(save_model(nodes, [declared("x", X)]), {"x": X})
    with adump.open(path) as dump:
        assert dump.ops[0].outputs[0].dtype == dtype
    assert np.array_equal(last_output(path), X)
    assert adump.diff(path, strict=True).passed


def test_text_passes_between_nodes_and_is_unchecked():
    nodes = [
        make_node("Cast", ["x"], ["text"], to=TensorProto.STRING),
        make_node("Cast", ["text"], ["y"], to=TensorProto.FLOAT),
    ]
    path = capture_model(save_model(nodes, [declared("x", X)]), {"x": X})
    assert np.array_equal(last_output(path), X)
    assert verdicts(path) == [("Cast", "unchecked")] * 2


def test_a_random_node_repeats_with_the_seed_and_is_unchecked():
    first, again = (capture_node("RandomNormalLike", X) for _ in range(2))
    assert np.array_equal(last_output(first), last_output(again))
    assert adump.diff(first).ops[0].reason == "it is random"
