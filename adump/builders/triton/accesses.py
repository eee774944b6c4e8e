"""Which arguments a Triton kernel loads from and stores to, found by reading its source.

Each variable carries the arguments that it may point into, and the blocks that it spans. A branch
whose condition is known at the launch is followed alone; otherwise both count.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_UNKNOWN = object()
_DEEPEST_CALL = 8
_LOADS = ("load", "load_tensor_descriptor")
_STORES = ("store", "store_tensor_descriptor", "scatter")


class Block(NamedTuple):
    axis: int  # of the stored block, counted from its last, which is -1
    name: str  # as the source has it, such as BLOCK_M
    size: int


@dataclass(frozen=True)
class _Item:
    """An origin of one item of a tuple."""

    at: int
    origin: "str | Block | _Item"


Origins = frozenset[str | Block | _Item]
_NONE: Origins = frozenset()


@dataclass
class Accesses:
    loaded: set[str] = field(default_factory=set)
    stored: dict[str, set[Block]] = field(default_factory=dict)
    has_tf32_product: bool = False  # a `dot` that leaves its precision to the device


def accesses(
    function: Callable[..., Any], pointers: Iterable[str], known: Mapping[str, Any]
) -> Accesses:
    """`known` has the launch's arguments, and `pointers` names those that hold tensors."""
    found = Accesses()
    _Reading(function, {name: frozenset([name]) for name in pointers}, dict(known), found, 0).run()
    return found


def python_function(kernel: Any) -> Callable[..., Any] | None:
    """The function inside `triton.jit` and the decorators around it."""
    if not type(kernel).__module__.startswith("triton."):
        return None
    inner = getattr(kernel, "fn", None)
    return inner if inspect.isfunction(inner) else python_function(inner)


@functools.cache
def _body(function: Callable[..., Any]) -> list[ast.stmt]:
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition.body


@functools.cache
def _compiled(node: ast.expr) -> Any:
    """The code of an expression of names and constants alone."""
    simple = not any(isinstance(part, ast.Call) for part in ast.walk(node))
    return compile(ast.Expression(node), "<kernel>", "eval") if simple else None


@dataclass
class _Reading:
    function: Callable[..., Any]
    origins: dict[str, Origins]
    known: dict[str, Any]
    found: Accesses
    depth: int
    returned: Origins = _NONE

    def run(self) -> Origins:
        self._statements(_body(self.function))
        return self.returned

    def _value(self, node: ast.expr) -> Any:
        """An expression's value, if it is the same throughout the launch."""
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        if names & (self.origins.keys() - self.known.keys()) or not (code := _compiled(node)):
            return _UNKNOWN
        outer = inspect.getclosurevars(self.function).nonlocals if self.function.__closure__ else {}
        try:
            value = eval(code, self.function.__globals__, {**outer, **self.known})
        except Exception:  # the kernel's own language allows more than Python does
            return _UNKNOWN
        return value.value if type(value).__name__ == "constexpr" else value

    def _statements(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            match statement:
                case ast.Assign(targets, value):
                    self._assign(targets, value)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign([target], value)
                case ast.AugAssign(target, _, value):
                    self._bind(target, _mixed(self._of(target) | self._of(value)), _UNKNOWN)
                case ast.If(test, body, other):
                    self._of(test)
                    self._either(self._taken(test, body, other))
                case ast.For() | ast.While():
                    self._loop(statement)
                case ast.With(_, body):
                    self._statements(body)
                case ast.Return(ast.expr() as value):
                    self.returned |= self._of(value)
                case ast.Expr(value):
                    self._of(value)

    def _taken(self, test: ast.expr, first: Any, second: Any) -> list[Any]:
        value = self._value(test)
        if isinstance(value, int | str | None):
            return [first if value else second]
        return [first, second]

    def _either(self, branches: Sequence[Sequence[ast.stmt]]) -> None:
        origins, known, ends = self.origins, self.known, []
        for branch in branches:
            self.origins, self.known = dict(origins), dict(known)
            self._statements(branch)
            ends.append((self.origins, self.known))
        for origins, known in ends[:-1]:
            for name, found in origins.items():
                self.origins[name] = self.origins.get(name, _NONE) | found
            self.known = {n: v for n, v in self.known.items() if known.get(n, _UNKNOWN) is v}

    def _loop(self, loop: ast.For | ast.While) -> None:
        self._of(loop.iter if isinstance(loop, ast.For) else loop.test)
        for node in ast.walk(loop):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._bind(node, self.origins.get(node.id, _NONE), _UNKNOWN)
        self._either([[], [*loop.body, *loop.body]])  # twice, for what one turn leaves to the next

    def _assign(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        pairs = [(target, value) for target in targets]
        if isinstance(first := targets[0], ast.Tuple) and isinstance(value, ast.Tuple):
            pairs[:1] = zip(first.elts, value.elts, strict=False)
        for target, origins, known in [(t, self._of(v), self._value(v)) for t, v in pairs]:
            self._bind(target, origins, known)

    def _bind(self, target: ast.expr, origins: Origins, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for at, part in enumerate(target.elts):
                self._bind(part, _item(origins, at), _UNKNOWN)
        elif isinstance(target, ast.Name):
            self.origins[target.id] = origins
            self.known.pop(target.id, None)
            if value is not _UNKNOWN:
                self.known[target.id] = value

    def _of(self, node: ast.AST) -> Origins:
        """What an expression may point into. The loads and stores in it are noted on the way."""
        match node:
            case ast.Name(name):
                return self.origins.get(name, _NONE)
            case ast.Attribute(_, "dtype" | "type" | "shape"):
                return _NONE
            case ast.IfExp(test, first, second):
                return self._of_all(self._taken(test, first, second))
            case ast.Subscript(value, ast.Tuple(index)):
                return _with_new_axes(self._of(value), index)
            case ast.Subscript(value, index) if type(at := self._value(index)) is int and at >= 0:
                return _item(self._of(value), at)
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                found = enumerate(map(self._of, items))
                return frozenset(_Item(at, origin) for at, origins in found for origin in origins)
            case ast.Call():
                return self._call(node)
        return _mixed(self._of_all(ast.iter_child_nodes(node)))

    def _of_all(self, nodes: Iterable[ast.AST]) -> Origins:
        return _NONE.union(*map(self._of, nodes))

    def _call(self, call: ast.Call) -> Origins:
        callee = self._value(call.func)
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        function = python_function(callee)
        if function and not function.__module__.startswith("triton."):
            return self._inner(function, call.args, keywords)
        receiver = self._of(call.func)
        given = [_mixed(self._of(node)) for node in (*call.args, *keywords.values())]
        named = dict(zip(keywords, given[len(call.args) :], strict=True))
        target = receiver or named.get("pointer") or next(iter(given), _NONE)
        pointers = {origin for origin in target if isinstance(origin, str)}
        blocks = {origin for origin in target if isinstance(origin, Block)}
        loads, stores = name in (*_LOADS, "gather"), name in _STORES
        if name.startswith("atomic_"):
            loads = stores = True
        self.found.loaded |= pointers if loads else set()
        for pointer in pointers if stores else ():
            self.found.stored.setdefault(pointer, set()).update(blocks)
        if name == "dot":
            self.found.has_tf32_product |= self._leaves_precision(keywords)
        if name == "arange" and len(call.args) == 2:
            return self._blocks(call.args[1:])
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            shape = keywords.get("block_shape") or call.args[4 if "ptr" in name else 3]
            return (given[0] if call.args else named["base"]) | self._blocks(_items(shape))
        return _NONE if loads or stores else receiver.union(*given)

    def _inner(
        self, function: Callable[..., Any], args: Sequence[ast.expr], named: Mapping[str, ast.expr]
    ) -> Origins:
        """Read a call of another of the program's kernels."""
        if self.depth >= _DEEPEST_CALL:
            return _NONE
        given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | {**named}
        origins = {name: self._of(node) for name, node in given.items()}
        values = {name: self._value(node) for name, node in given.items()}
        known = {name: value for name, value in values.items() if value is not _UNKNOWN}
        return _Reading(function, origins, known, self.found, self.depth + 1).run()

    def _blocks(self, sizes: Sequence[ast.expr]) -> Origins:
        return frozenset(
            Block(at - len(sizes), ast.unparse(node), size)
            for at, node in enumerate(sizes)
            if type(size := self._value(node)) is int and size > 1
        )

    def _leaves_precision(self, keywords: Mapping[str, ast.expr]) -> bool:
        given = {name: self._value(node) for name, node in keywords.items()}
        exact = given.get("input_precision") in ("ieee", "tf32x3")
        return not exact and given.get("allow_tf32") is not False


def _item(origins: Origins, at: int) -> Origins:
    """Those of a tuple's item. An origin that belongs to no one item may be that of any."""
    own = (o.origin for o in origins if isinstance(o, _Item) and o.at == at)
    return frozenset([*own, *(o for o in origins if not isinstance(o, _Item))])


def _mixed(origins: Origins) -> Origins:
    """Those of all items of a tuple, where it is not known which is used."""
    while any(isinstance(origin, _Item) for origin in origins):
        origins = frozenset(o.origin if isinstance(o, _Item) else o for o in origins)
    return origins


def _items(node: ast.expr) -> Sequence[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple | ast.List) else ()


def _with_new_axes(origins: Origins, index: Sequence[ast.expr]) -> Origins:
    """After an index such as `[:, None]`, a block's axes are those of the slices."""
    axes = [at - len(index) for at, item in enumerate(index) if isinstance(item, ast.Slice)]
    return frozenset(
        origin._replace(axis=axes[origin.axis])
        if isinstance(origin, Block) and -origin.axis <= len(axes)
        else origin
        for origin in origins
    )
