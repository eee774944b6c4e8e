"""Small ONNX models, and ways to capture them whole or with one kernel spoiled."""

import itertools
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import adump
from adump.builders.onnx.capture import OnnxRun
from adump.builders.onnx.session import NodeRunner

WRONG_PASS = "ReshapeFusion"  # the one that `optimise_instead` pretends to be
_numbers = itertools.count()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f4")


def declared(name, array, shape=None):
    element = helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype)
    return helper.make_tensor_value_info(name, element, np.shape(array) if shape is None else shape)


def save_model(nodes, inputs, constants=None, opset=21, path="model.onnx", domains=(), **fields):
    """`inputs` are value infos. The model's output is the last node's first."""
    weights = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    output = onnx.ValueInfoProto(name=nodes[-1].output[0])
    graph = helper.make_graph(nodes, "graph", inputs, [output], weights)
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(name, 1) for name in domains)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10, **fields), path)
    return Path(path)


def parsed(text, path="model.onnx"):
    """Save a model from ONNX's text form, which begins at the graph's signature."""
    head = '<ir_version: 10, opset_import: ["" : 21]> graph '
    onnx.save(onnx.parser.parse_model(head + text), path)
    return Path(path)


def capture_model(model, inputs=None, provider=None, seed=0, optimised="outputs", **dims):
    path = Path(f"run{next(_numbers)}.h5")
    if isinstance(inputs, dict):
        np.savez("inputs.npz", **inputs)
        inputs = Path("inputs.npz")
    run = OnnxRun(Path(model), inputs, provider, seed, dims)
    with adump.capture(path) as recorder:
        run.record(recorder, optimised)
    return path


def capture_node(op_type, *arrays, opset=21, outputs=1, attributes=None, **more):
    """One node under onnxruntime. An input of None is left out.

    `outputs` is their number, or says of each whether it is asked for. `attributes` is for
    those whose names are taken here.
    """
    names = ["" if array is None else f"x{at}" for at, array in enumerate(arrays)]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{at}" if asked else "" for at, asked in enumerate(wanted)]
    node = helper.make_node(op_type, names, results, **(attributes or {}), **more)
    feed = {name: array for name, array in zip(names, arrays, strict=True) if name}
    inputs = [declared(*item) for item in feed.items()]
    model = save_model([node], inputs, opset=opset, domains=filter(None, [node.domain]))
    # A .npz cannot hold types such as int4, so those are given as floats.
    plain = {name: x.astype("f4") if x.dtype.kind == "V" else x for name, x in feed.items()}
    return capture_model(model, plain, optimised="off")


def judge(op):
    """One operator's result, without the search for a fault's cause, which takes far longer."""
    with mock.patch("adump.analysis.diffing.diagnose_faults"):
        return adump.diff(adump.Dump(Path("node"), "node", [replace(op, index=0)])).ops[0]


def with_output(op, at, values):
    outputs = list(op.outputs)
    outputs[at] = adump.Tensor.of(values, name=outputs[at].name)
    return replace(op, outputs=tuple(outputs))


def spoil(monkeypatch, name, change):
    """Make the kernel of the node `name` return `change(its first output, its inputs)`."""
    run = NodeRunner.run

    def spoiled(self, node, values, constants):
        made = run(self, node, values, constants)
        if name in (node.name, node.op_type):
            right = made[node.output[0]]
            wrong = change(right.copy(), [values[name] for name in node.input if name])
            made[node.output[0]] = np.asarray(wrong).astype(right.dtype)
        return made

    monkeypatch.setattr(NodeRunner, "run", spoiled)


def optimise_instead(monkeypatch, other):
    """Make the optimiser rewrite any model into the model `other`, as a wrong pass would."""
    start = onnxruntime.InferenceSession

    def session(model, options, **more):
        optimises = options.graph_optimization_level.name != "ORT_DISABLE_ALL"
        is_spoiled = optimises and WRONG_PASS not in more.get("disabled_optimizers", ())
        return start(str(other) if is_spoiled else model, options, **more)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)


def save_block(dtype="float32"):
    """Embedding, normalisation, attention scores, an MLP, then a convolution and a resize."""
    generator = np.random.default_rng(0)
    shapes = {"table": (50, 64), "gain": (64,), "bias": (64,), "w": (64, 64), "k": (4, 1, 3, 3)}
    constants = {name: generator.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    constants["w"] /= 8
    constants["table"] /= 10
    constants |= {"axis": np.array([1]), "scales": np.float32([1, 1, 1.5, 0.5])}

    def node(op_type, inputs, output, module, **attributes):
        name = f"/{module}/{op_type}"
        return helper.make_node(op_type, inputs.split(","), [output], name, **attributes)

    nodes = [
        node("Gather", "table,ids", "embedded", "embed"),
        node("LayerNormalization", "embedded,gain,bias", "normal", "block.0/norm", epsilon=1e-5),
        node("MatMul", "normal,w", "hidden", "block.0/mlp"),
        node("Gelu", "hidden", "active", "block.0/mlp"),
        node("Add", "active,embedded", "sum", "block.0"),
        node("Softmax", "sum", "scores", "head"),
        node("Unsqueeze", "scores,axis", "image", "head"),
        node("Conv", "image,k", "features", "head", pads=[1, 1, 1, 1]),
        node("Resize", "features,,scales", "resized", "head", mode="linear"),
    ]
    return save_model(nodes, [declared("ids", np.int64(0), ["batch", "tokens"])], constants)


BLOCK_INPUTS = {"ids": np.random.default_rng(1).integers(0, 50, (2, 12))}
