"""An ONNX model as a list of nodes in running order, and its constants on demand."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import AttributeProto, NodeProto, numpy_helper

from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.optimised import RANDOM


class Graph:
    """A model's main graph, or a subgraph of a node."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = _in_order(list(graph.node))
        self.inputs = list(graph.input)
        self.outputs = [value.name for value in graph.output]
        self.constants: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = {
            **{tensor.name: tensor for tensor in graph.initializer},
            **{sparse.values.name: sparse for sparse in graph.sparse_initializer},
        }
        self._subgraphs = {
            id(node): {a.name: Graph(a.g) for a in node.attribute if a.HasField("g")}
            for node in self.nodes
        }

    def subgraphs(self, node: NodeProto) -> dict[str, "Graph"]:
        """Those of one of its nodes, by the names of their attributes."""
        return self._subgraphs[id(node)]


class OnnxModel:
    """A loaded model. Its local functions are inlined, so that each node is one kernel."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
            self.model = onnx.inliner.inline_local_functions(model) if model.functions else model
        except OSError as error:
            raise AdumpError(f"{path} cannot be read: {error.strerror}") from error
        except (DecodeError, RuntimeError, onnx.checker.ValidationError) as error:
            raise AdumpError(f"{path} is not an ONNX model, or is cut short: {error}") from error
        self.graph = Graph(self.model.graph)
        self.opsets = {domain(entry.domain): entry.version for entry in self.model.opset_import}

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = self.array(tensor.values), self.array(tensor.indices)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            flat = places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)
            dense.flat[flat] = values
            return dense
        if onnx.external_data_helper.uses_external_data(tensor):
            # Loading fills in the message that it is given, which would keep every weight alive.
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
        return numpy_helper.to_array(tensor, str(self.path.parent))

    def attribute(self, attribute: AttributeProto) -> Any:
        """An attribute as plain data or an array. A subgraph is only described."""
        value = onnx.helper.get_attribute_value(attribute)
        return [*map(self._plain, value)] if isinstance(value, list) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="replace")
            case onnx.TensorProto() | onnx.SparseTensorProto():
                return self.array(value)
            case onnx.GraphProto():
                return f"a subgraph of {len(value.node)} nodes"
            case onnx.TypeProto():
                return onnx.helper.printable_type(value)
        return value


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def name_of(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def module_of(node: NodeProto) -> str:
    """The path of the PyTorch module that the node was exported from."""
    for entry in node.metadata_props:
        # The dynamo exporter lists the modules around a node, and then the node's own name.
        if entry.key == "pkg.torch.onnx.name_scopes":
            return "".join(re.findall(r"'([^']*)'", entry.value)[-2:-1])
    # The TorchScript exporter names a node by them: /encoder/layer.0/MatMul.
    return str(node.name.rpartition("/")[0].strip("/").replace("/", "."))


def is_random(node: NodeProto) -> bool:
    """Whether it, or a node in its subgraphs, draws random numbers. So may a training dropout."""
    if node.op_type in RANDOM or (node.op_type == "Dropout" and any(node.input[2:])):
        return True
    return any(is_random(inner) for attribute in node.attribute for inner in attribute.g.node)


def needs(node: NodeProto) -> list[str]:
    """The values that a node reads: its inputs, then those that its subgraphs take from outside."""
    return list(dict.fromkeys(filter(None, (*node.input, *_captured(node)))))


def _captured(node: NodeProto) -> Iterator[str]:
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            own = {value.name for value in graph.input}
            own |= {tensor.name for tensor in graph.initializer}
            own |= {sparse.values.name for sparse in graph.sparse_initializer}
            own |= {name for inner in graph.node for name in inner.output}
            read = [name for inner in graph.node for name in needs(inner)]
            read += [value.name for value in graph.output]
            yield from (name for name in read if name not in own)


def _in_order(nodes: list[NodeProto]) -> list[NodeProto]:
    """Sort nodes topologically, keeping the file's order where possible. It may be unsorted."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output}
    waiting = [{makers[name] for name in needs(node) if name in makers} for node in nodes]
    readers = defaultdict(list)
    for at, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(at)
    ready, ordered = [at for at, sources in enumerate(waiting) if not sources], []
    while ready:
        ordered.append(nodes[done := heapq.heappop(ready)])
        for at in readers[done]:
            waiting[at].remove(done)
            if not waiting[at]:
                heapq.heappush(ready, at)
    return ordered
