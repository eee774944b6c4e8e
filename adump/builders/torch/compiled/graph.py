"""An ATen graph as data, read from the text that Inductor keeps of it. Nothing in it is run."""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from adump.model import values
from adump.model.records import CallSite

TYPE = "inductor.graph"
INPUT, CONSTANT, OPAQUE = "input", "constant", "opaque"  # the targets that are no functions
# They give the same elements in another shape or order.
RESHAPING = re.compile(r"aten\.(view|_unsafe_view|reshape|squeeze|unsqueeze|alias|detach)\.\w+")
PERMUTING = re.compile(r"aten\.(permute|t|transpose)\.\w+")
LONGEST_LINE = 200  # characters kept of a source line
_NUMBERS = {"inf": math.inf, "nan": math.nan}
_SITE = re.compile(r"\s*# File: (.*):(\d+) in (\S+), code: (.*)")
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


class Graph(msgspec.Struct):
    nodes: list[Node]
    results: dict[str, str]  # the node of each output, by the output's name

    def encoded(self) -> bytes:
        return msgspec.json.encode(self)


def _named(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _named(item)
    elif isinstance(value, dict) and "node" in value:
        yield str(value["node"])


def parse(code: str, annotated: str) -> Graph:
    """`code` defines the graph as a module. `annotated` has the source lines of its nodes."""
    classes = (item for item in ast.parse(code).body if isinstance(item, ast.ClassDef))
    module = next(item for item in classes if item.name == "Repro")
    forward = next(f for f in module.body if isinstance(f, ast.FunctionDef) and f.name == "forward")
    nodes = {arg.arg: Node(arg.arg, INPUT) for arg in forward.args.args[1:]}
    sites, results = dict(_sites(annotated)), {}
    for statement in forward.body:
        match statement:
            case ast.Assign(value=ast.Constant(None)):  # it frees a value
                pass
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                node = _node(name, value)
                node.site = sites.get(name)
                first = next(node.reads(), "")
                if node.target == "aten.copy_.default" and nodes[first].target == INPUT:
                    results[first] = name  # which is how a graph changes an input
                    node.target = "aten.copy.default"
                nodes[name] = node
            case ast.Return(ast.Tuple(items) | ast.List(items)):
                named = (pair for pair in enumerate(items) if isinstance(pair[1], ast.Name))
                results |= {f"result{at}": ast.unparse(item) for at, item in named}
    computed = {label: name for label, name in results.items() if not _is_input(name, nodes)}
    return Graph(list(nodes.values()), computed)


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
