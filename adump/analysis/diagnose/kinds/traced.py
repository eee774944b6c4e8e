"""Any other formula that a user wrote with NumPy: its own operations are the steps that slip."""

import linecache
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis
from adump.analysis.diagnose.kinds import reducing
from adump.analysis.diagnose.kinds.steps import Steps, is_formula, slips
from adump.kernels.references.function import FunctionReference
from adump.model.dtypes import Array
from adump.model.values import map_leaves

KIND = "wrong step"
_NUMPY, _ADUMP = (
    f"{Path(str(sys.modules[name].__file__).rpartition('/')[0])}/" for name in ("numpy", "adump")
)
_MOST_QUOTED = 60
_MOST_VARIABLES = 12
# Operations that are taken for each other.
_CONFUSED: tuple[tuple[np.ufunc, ...], ...] = (
    (np.add, np.subtract, np.multiply),
    (np.multiply, np.divide),
    (np.maximum, np.minimum),
    (np.exp, np.exp2, np.expm1),
    (np.log, np.log2, np.log10, np.log1p),
    (np.sin, np.cos),
    (np.floor, np.ceil, np.rint, np.trunc),
    (np.less, np.less_equal, np.greater, np.greater_equal),
    (np.equal, np.not_equal),
    (np.floor_divide, np.remainder),
)


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    if isinstance(call.reference, FunctionReference) and is_formula(call, _formula):
        yield from slips(call, _formula)


def _formula(call: Call, steps: Steps) -> Array:
    earlier = {x.name: x.values for x in call.floats}

    class Traced(np.ndarray):  # type: ignore[type-arg,unused-ignore]
        """An array whose operations, and those of all that is computed from it, go by `steps`."""

        def __array_ufunc__(
            self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
        ) -> Any:
            result = _apply(steps, earlier, ufunc, method, plain(inputs), plain(options))
            return options["out"][0] if "out" in options else traced(result)

        def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
            if function in (np.sum, np.mean, np.max, np.min, np.var, np.std, np.prod):
                return super().__array_function__(function, types, args, kwargs)
            return traced(_call(steps, function, plain(args), plain(kwargs)))

    def plain(value: Any) -> Any:
        return map_leaves(lambda a: a.view(np.ndarray) if isinstance(a, Traced) else a, value)

    def traced(value: Any) -> Any:
        return value.view(Traced) if type(value) is np.ndarray else value

    return np.asarray(call.run({x.slot: traced(x.values) for x in call.operands}))


def _place(operation: str) -> str:
    """Names the operation by the user's line that runs it; empty for adump's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_code.co_filename == __file__ or frame.f_code.co_filename.startswith(_NUMPY)
    ):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename.startswith(_ADUMP):
        return ""
    first, last, start, stop = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    code = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    code = (code[start:stop] if first == last else code).strip()
    if len(code) > _MOST_QUOTED:
        code = f"{code[: _MOST_QUOTED // 2]} ... {code[-_MOST_QUOTED // 2 :]}"
    return f"the {operation} in `{code}` (line {frame.f_lineno} of the reference)"


def _apply(
    steps: Steps, earlier: dict[str, Array], ufunc: np.ufunc, method: str, inputs: Any, options: Any
) -> Any:
    run: Callable[..., Any] = getattr(ufunc, method)
    operation = (
        {"add": "sum"}.get(ufunc.__name__, ufunc.__name__) if method == "reduce" else ufunc.__name__
    )
    name, plain = _place(operation), "out" not in options and options.get("where", True) is True
    if name and method == "reduce" and ufunc in reducing.NEUTRAL and plain:
        return _reduce(
            steps, name, ufunc, inputs[0], options.get("axis", 0), options.get("keepdims")
        )
    if not name or method != "__call__" or ufunc.nout > 1:
        return run(*inputs, **options)
    sides = ("left operand", "right operand") if len(inputs) == 2 else ("operand",) * len(inputs)
    inputs = [
        _operand(steps, earlier, f"{name} takes {{}} as its {side}", _constant(steps, name, value))
        for side, value in zip(sides, inputs, strict=True)
    ]
    others = [(o.__name__, o) for group in _CONFUSED if ufunc in group for o in group if o != ufunc]
    run = steps.choice(KIND, f"{name} is done as {{}}", lambda: others) or run
    if ufunc in (np.subtract, np.divide) and steps.slip(KIND, f"{name} has its operands swapped"):
        inputs = inputs[::-1]
    result = np.asarray(run(*inputs))
    if result.dtype.kind in "fc" and ufunc is not np.matmul:
        kept = (
            [""]
            if len(inputs) == 1
            else [": only its left side is kept", ": only its right side is kept"]
        )
        for side, value in zip(kept, inputs, strict=False):
            if steps.slip("step missing", f"{name} is missing{side}"):
                result = np.broadcast_to(value, result.shape).astype(result.dtype)
    if ufunc is np.divide and steps.slip("step missing", f"{name} lacks its numerator"):
        result = np.broadcast_to(1 / np.asarray(inputs[1]), result.shape).copy()
    if result.dtype.kind in "fc":
        earlier[f"the result of {name}"] = result = steps.value(f"the result of {name}", result)
    if "out" in options:
        np.copyto(options["out"][0], result, "unsafe", options.get("where", True))
    return result if result.ndim else result[()]


def _operand(steps: Steps, earlier: dict[str, Array], text: str, value: Any) -> Any:
    """Another variable of the same shape may be used by mistake."""
    alike = [name for name, other in earlier.items() if other.shape == np.shape(value) != ()]
    other = steps.choice(KIND, text, lambda: zip(alike, alike[:_MOST_VARIABLES], strict=False))
    return earlier.get(other, value) if other else value


def _constant(steps: Steps, name: str, value: Any) -> Any:
    if isinstance(value, float) and np.isfinite(value):
        return steps.constant("wrong constant", f"the constant of {name}", float(value))
    return value


def _reduce(steps: Steps, name: str, how: np.ufunc, values: Array, axis: Any, keep: Any) -> Any:
    if values.dtype.kind != "f" or not values.ndim or not values.size:
        return how.reduce(values, axis=axis, keepdims=bool(keep))
    axes = sorted(np.atleast_1d(np.arange(values.ndim) if axis is None else axis) % values.ndim)
    last = range(-len(axes), 0)
    moved = np.moveaxis(values, axes, last)
    outer = moved.shape[: -len(axes)]
    result = steps.reduce([name], how, moved.reshape(*outer, -1))
    result = steps.value(f"the result of {name}", result)
    if result.shape[-1] > 1:  # each block has its own, which only a broadcast can use
        return np.moveaxis(result.reshape(moved.shape), last, axes)
    return np.expand_dims(result[..., 0], axes) if keep else result[..., 0][()]


def _call(steps: Steps, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    name = _place(function.__name__) if function in (np.where, np.clip) and len(args) == 3 else ""
    for at in ((1, 2) if function is np.where else (0,)) if name else ():
        which = f": it always gives its argument {at}" if at else ""
        if steps.slip("step missing", f"{name} is missing{which}"):
            return np.broadcast_to(args[at], result.shape).astype(result.dtype)
    for at in (1, 2) if name else ():
        constant = np.ndim(args[at]) == 0 and args[at] != 0
        if constant and steps.slip("wrong constant", f"{name} uses 0 in place of {args[at]}"):
            return function(*args[:at], 0.0, *args[at + 1 :], **kwargs)
    return result
