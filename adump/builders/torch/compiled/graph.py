"""An ATen graph as data, read from the text that Inductor keeps of it. Nothing in it is run."""

import ast
import math
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch

from adump.model import values
from adump.model.records import CallSite

TYPE = "inductor.graph"
INPUT, CONSTANT, OPAQUE = "input", "constant", "opaque"  # the targets that are no functions
CHOICE = "python.IfExp"  # takes a condition, and the results of two branches
# The workspaces that hold the program's own graph, and how those with its tensors begin.
SOURCE, SOURCE_INPUT, SOURCE_RESULT = "source", "source takes ", "source gives "
BUFFER = "buffer"  # among the `attrs` of those tensors, which have no place
# They give the same elements in another shape or order.
RESHAPING = re.compile(r"aten\.(view|_unsafe_view|reshape|squeeze|unsqueeze|alias|detach)\.\w+")
PERMUTING = re.compile(r"aten\.(permute|t|transpose)\.\w+")
LONGEST_LINE = 200  # characters kept of a source line
_NUMBERS = {"inf": math.inf, "nan": math.nan}
_SITE = re.compile(r"\s*# File: (.*):(\d+) in (\S+), code: (.*)")
_FORWARD = re.compile(r"^( *)def forward\(self.*\n(?:(?:\1 .*| *)(?:\n|\Z))+", re.M)
_SUBGRAPH = re.compile(r"^ +class (\w+)\(torch\.nn\.Module\):$", re.M)
_ASSIGNED = re.compile(r"\s*(\w+)(?::| =)")


class Node(msgspec.Struct, omit_defaults=True):
    """In `args` and `kwargs`, {"node": name} stands for an earlier node's value."""

    name: str
    target: str  # such as "aten.add.Tensor", or "python.Mult" for arithmetic on sizes
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    site: CallSite | None = None
    module: str = ""

    def reads(self) -> Iterator[str]:
        return _named([self.args, *self.kwargs.values()])


class Graph(msgspec.Struct, omit_defaults=True):
    nodes: list[Node]
    results: dict[str, str]  # the node of each output, by the output's name
    default_type: str = ""  # PyTorch's, in the program
    # The rest is for the program's own graph.
    arguments: dict[str, str] = {}  # the compiled graph's name for each input that it has too
    missing: str = ""  # why it has no nodes

    def encoded(self) -> bytes:
        return msgspec.json.encode(self)


def _named(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _named(item)
    elif isinstance(value, dict) and "node" in value:
        yield str(value["node"])


def parse(code: str, annotated: str) -> Graph:
    """`code` has the graph's `forward`. `annotated` has its nodes' source lines, and subgraphs."""
    reading = _Reading(annotated)
    forward = _forward(code)
    inputs = [arg.arg for arg in forward.args.args[1:]]
    reading.nodes = nodes = {name: Node(name, INPUT) for name in inputs}
    returned = reading.read(forward, _SUBGRAPH.split(annotated)[0], {}, "")
    named = ((at, item) for at, item in enumerate(returned) if isinstance(item, dict))
    results = reading.changed | {
        f"result{at}": item["node"] for at, item in named if "node" in item
    }
    computed = {label: name for label, name in results.items() if not _is_input(name, nodes)}
    return Graph(list(nodes.values()), computed, str(torch.get_default_dtype()))


def _forward(code: str) -> ast.FunctionDef:
    """What surrounds it need not be Python: a subgraph is printed as `<lambda>()`."""
    if not (found := _FORWARD.search(code)):
        raise SyntaxError("it has no forward function")
    definition = ast.parse(textwrap.dedent(found[0])).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


class _Reading:
    """Both branches of a `cond` become nodes of the graph, followed by one that chooses."""

    def __init__(self, annotated: str) -> None:
        self.nodes: dict[str, Node] = {}
        self.changed: dict[str, str] = {}  # the last node of each input that is changed
        parts = _SUBGRAPH.split(annotated)[1:]
        names = parts[::2]  # a name that two nested subgraphs share tells neither
        self._subgraphs = {
            n: text for n, text in zip(names, parts[1::2], strict=True) if names.count(n) == 1
        }

    def read(
        self, forward: ast.FunctionDef, annotated: str, bound: Mapping[str, Any], prefix: str
    ) -> list[Any]:
        """Add a function's nodes, and give what it returns. `bound` has its arguments."""

        def renamed(value: Any) -> Any:
            if isinstance(value, list):
                return [*map(renamed, value)]
            if isinstance(value, dict) and "node" in value:
                return bound.get(value["node"], {"node": prefix + value["node"]})
            return value

        sites = dict(_sites(annotated))
        for statement in forward.body:
            match statement:
                case ast.Assign(value=ast.Constant(None)):  # it frees a value
                    pass
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    node = _node(prefix + name, value)
                    node.args, node.site = renamed(node.args), sites.get(name)
                    node.kwargs = {key: renamed(value) for key, value in node.kwargs.items()}
                    self._add(node)
                case ast.Return(ast.Tuple(items) | ast.List(items)):
                    return [renamed(_value(item)) for item in items]
        return []

    def _add(self, node: Node) -> None:
        first = next(node.reads(), "")
        if node.target == "aten.copy_.default" and self.nodes[first].target == INPUT:
            self.changed[first] = node.name  # which is how a graph changes an input
            node.target = "aten.copy.default"
        if node.target.startswith("higher_order."):
            node.args = [self._attribute(value) or value for value in node.args]
        match node.target, node.args:
            case "higher_order.cond", [test, str(one), str(other), list(operands)] if (
                self._subgraphs.keys() >= {one, other}
            ):
                branches = (self._branch(node, name, operands) for name in (one, other))
                node.target, node.args = CHOICE, [test, *branches]
        self.nodes[node.name] = node

    def _attribute(self, value: Any) -> str:
        """The name of the subgraph, or of another attribute, that an argument stands for."""
        node = self.nodes.get(value.get("node", "")) if isinstance(value, dict) else None
        return node.args[0] if node and node.target == CONSTANT else ""

    def _branch(self, node: Node, name: str, operands: list[Any]) -> list[Any]:
        forward = _forward(text := self._subgraphs[name])
        bound = dict(zip((arg.arg for arg in forward.args.args[1:]), operands, strict=False))
        return self.read(forward, text, bound, f"{node.name}.{name}.")


def _is_input(name: str, nodes: Mapping[str, Node]) -> bool:
    """A forward graph also returns the inputs, and views of them, that its backward one needs."""
    while RESHAPING.fullmatch(nodes[name].target) or PERMUTING.fullmatch(nodes[name].target):
        name = next(nodes[name].reads())
    return nodes[name].target == INPUT


def _sites(annotated: str) -> Iterator[tuple[str, CallSite]]:
    site = None
    for line in annotated.splitlines():
        if found := _SITE.fullmatch(line):
            site = CallSite(found[1], int(found[2]), found[3], found[4].strip()[:LONGEST_LINE])
        elif "# No stacktrace" in line:
            site = None
        elif site and (found := _ASSIGNED.match(line)):
            yield found[1], site


def _node(name: str, expression: ast.expr | None) -> Node:
    match expression:
        case ast.Attribute(ast.Name("self"), attribute):
            return Node(name, CONSTANT, [attribute])
        case ast.Subscript(whole, index):
            return Node(name, "python.getitem", [_value(whole), _value(index)])
        case ast.BinOp(left, how, right) | ast.Compare(left, [how], [right]):
            return Node(name, f"python.{type(how).__name__}", [_value(left), _value(right)])
        case ast.UnaryOp(how, operand):
            return Node(name, f"python.{type(how).__name__}", [_value(operand)])
        case ast.Call(function, args, keywords):
            target = ast.unparse(function).removeprefix("torch.ops.")
            named = {str(word.arg): _value(word.value) for word in keywords}
            return Node(name, target, [*map(_value, args)], named)
    return Node(name, OPAQUE)


def _value(expression: ast.expr) -> Any:
    match expression:
        case ast.Name(name):
            return values.encode(_NUMBERS[name]) if name in _NUMBERS else {"node": name}
        case ast.List(items) | ast.Tuple(items):
            return [*map(_value, items)]
        case ast.Call(ast.Name("device")):
            return {"device": True}
        case ast.Attribute():  # a dtype, a layout or a memory format
            return ast.unparse(expression)
        case ast.UnaryOp(ast.USub(), ast.Name("inf")):
            return values.encode(-math.inf)
    try:
        return values.encode(ast.literal_eval(expression))
    except ValueError:
        return values.encode(values.Opaque(ast.unparse(expression)[:80]))
