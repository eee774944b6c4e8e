"""A user's plain function as a reference."""

import contextlib
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from adump.kernels.bounds.allowance import Arithmetic
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.orders import kernel_order
from adump.kernels.bounds.rounded import Runs, rounded
from adump.kernels.bounds.sensitivity import Arrays, Nudge
from adump.kernels.bounds.terms import SHORT_SUM
from adump.kernels.expected import (
    Expected,
    Reference,
    Unchecked,
    Violation,
    targets,
    working_precision,
)
from adump.kernels.references import quantising
from adump.kernels.references.choices import Choices
from adump.kernels.references.inputs import (
    Convert,
    in_memory,
    may_be_positions,
    nudged,
    nudged_with_integers,
    roomy,
    single,
    widened,
    with_float32_scalars,
)
from adump.kernels.user_code import dialects
from adump.kernels.user_code.binding import buffer_parameters, call_with, outputs_of
from adump.kernels.user_code.loading import load_function
from adump.model import adapters, digests, dtypes
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, Caveat, DamageError, invalid
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import Opaque, leaves, map_leaves

# What a function returned, by (False, position), and its inputs afterwards, by (True, slot).
Results = dict[tuple[bool, int], Array]

_BY_PREDICATE = Caveat("a predicate judged its outputs, and no values were compared")
_ELEMENTWISE_TERMS = 8  # a result that depends on so few input elements has no sum inside
_OPERAND_SHARE = 0.4  # of the input; a plain float32 GELU needs 0.15


@dataclass(frozen=True)
class Options:
    """What `@adump.reference` was told. It is kept on the function, as `adump_options`."""

    unordered: tuple[int, ...] = ()
    axis: int = -1
    predicate: bool = False


@dataclass(frozen=True, kw_only=True)
class _Runs(Runs):
    converted: Callable[[Convert], Arrays]  # with each input read in some other way

    def is_summed(self, tensor: Tensor, key: Hashable) -> bool:
        """Whether many elements of this input meet in one of the result, unlike a norm's weight."""
        shape = self.exact[key].shape
        spans = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.shape == shape or any(n not in (1, length) for n, length in spans):
            return True
        if tensor.size <= _ELEMENTWISE_TERMS:
            return False

        def alone(nudge: Nudge) -> Arrays:
            return self.converted(lambda t: (nudged(nudge) if t is tensor else widened)(t))

        return Runs([tensor], self.exact, alone).longest_sum(key) > _ELEMENTWISE_TERMS


@dataclass(frozen=True)
class FunctionReference(Reference):
    """Runs the function in float64 for the values, and again to see what rounding can do."""

    function: Callable[..., Any] | str  # or "module:function", which any process can load
    prefers: str = ""  # the framework to try first, unless the function's annotations name one
    registered_by: str = ""  # the module or file that registers it whenever that is loaded
    _dialects: Choices[str] = field(default_factory=Choices, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.prefers and self.prefers not in dialects.DIALECTS:
            raise invalid("the framework", self.prefers, " or ".join(dialects.DIALECTS))

    @property
    def _loaded(self) -> Callable[..., Any]:
        return load_function(self.function) if isinstance(self.function, str) else self.function

    def expect(self, op: Operator) -> Sequence[Expected | None]:
        options: Options = getattr(self._loaded, "adump_options", Options())
        try:
            if options.predicate:
                return self._by_predicate(op)
            op = replace(op, inputs=tuple(map(in_memory, op.inputs)))
            dialect, exact = self._first_run(op)
            op, exact = self._nearest_reading(op, dialect, exact)
        except DamageError:
            raise
        except AdumpError as error:
            if any(isinstance(leaf, Opaque) for leaf in leaves(op.arguments)):
                raise Unchecked(f"an argument was not stored, and {error}") from error
            raise
        arrange = _arrangement(op, exact, options)

        def in_float32() -> Arrays:
            with contextlib.suppress(AdumpError):  # it may need float64
                return arrange(self._run(op, dialect, single))
            return {}

        nudges_integers = any(map(may_be_positions, op.inputs))

        def with_nudge(nudge: Nudge) -> Arrays:
            nonlocal nudges_integers
            if nudges_integers:
                with contextlib.suppress(AdumpError):
                    return arrange(self._run(op, dialect, nudged_with_integers(op, nudge)))
                nudges_integers = False  # it uses them as indices or bits
            return arrange(self._run(op, dialect, nudged(nudge)))

        runs = _Runs(
            op.inputs,
            arrange(exact),
            with_nudge,
            in_float32,
            losses=self.losses(op),
            converted=lambda convert: arrange(self._run(op, dialect, convert)),
        )
        bare = [Expected(Tensor.of(a), input=at if own else None) for (own, at), a in exact.items()]
        return [
            replace(_expected(op, runs, key, target), input=entry.input)
            for key, entry, target in zip(exact, bare, targets(op, bare), strict=True)
        ]

    def compute(self, op: Operator) -> Sequence[Tensor | None]:
        dialect = self._dialects.get(op)
        results = self._run(op, dialect, widened) if dialect else self._first_run(op)[1]
        return [*map(Tensor.of, results.values())]

    def losses(self, op: Operator) -> Callable[[int], Arrays]:
        """As in `Runs`. None are known for a plain function."""
        return lambda samples: {}

    def _first_run(self, op: Operator) -> tuple[str, Results]:
        """The framework that the function is written in, and its results in float64."""
        dialect, results = dialects.first_that_runs(
            self._loaded, op, self.prefers, lambda name: self._run(op, name, widened)
        )
        self._dialects.keep(op, dialect)
        return dialect, results

    def _nearest_reading(
        self, op: Operator, dialect: str, whole: Results
    ) -> tuple[Operator, Results]:
        """The results in float64, and the call that gave them.

        A float32 kernel may take its scalars as float32, which `1 - 0.999` amplifies. That is as
        right as taking them whole, so the reading that is nearer to the kernel's result counts.
        """
        if other := with_float32_scalars(op):
            with contextlib.suppress(AdumpError):
                results = self._run(other, dialect, widened)
                if _distance(op, results) < _distance(op, whole):
                    return other, results
        return op, whole

    def _by_predicate(self, op: Operator) -> list[Expected]:
        def ask(dialect: str) -> Any:
            inputs, outputs = ([*map(widened, side)] for side in (op.inputs, op.results))
            return self._call(op, dialect, "float64", inputs, {"outputs": outputs})

        name, (_, answer) = (
            self._name,
            dialects.first_that_runs(self._loaded, op, self.prefers, ask),
        )
        if adapters.is_tensor(answer) and not answer.shape:
            answer = adapters.to_numpy(answer)[()]
        if not isinstance(answer, bool | np.bool):
            raise AdumpError(
                f"the predicate {name} must return True or False, not a {type(answer).__name__}"
            )
        if not answer:
            raise Violation(f"the predicate {name} refuses its outputs")
        return [Expected(tensor, notes=(_BY_PREDICATE,)) for tensor in op.results]

    @property
    def _name(self) -> str:
        return getattr(self._loaded, "__name__", type(self._loaded).__name__)

    def _call(
        self, op: Operator, dialect: str, real: str, inputs: list[Array], extras: Mapping[str, Any]
    ) -> Any:
        try:
            with np.errstate(all="ignore"), dialects.running(dialect, op, real) as hand:
                call = op
                if dialect != dialects.NUMPY:  # which takes the arguments as they are
                    handed = {name: map_leaves(hand, v) for name, v in op.arguments.items()}
                    call = replace(op, arguments=handed)
                return call_with(self._loaded, call, [*map(hand, inputs)], map_leaves(hand, extras))
        except AdumpError as error:
            raise AdumpError(
                f"the reference {self._name} does not fit {op.type}: {error}"
            ) from error
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = getattr(getattr(self._loaded, "__code__", None), "co_filename", None)
            # The last frame of a framework's error is deep inside the framework.
            frame = (
                [f for f in frames if f.filename == own and dialect != dialects.NUMPY] or frames
            )[-1]
            raise AdumpError(
                f"the reference {self._name} raised {type(error).__name__}: {error} "
                f"({frame.filename}:{frame.lineno})"
            ) from error

    def _run(self, op: Operator, dialect: str, convert: Convert) -> Results:
        inputs = [roomy(op, convert(tensor)) for tensor in op.inputs]
        if dialect != dialects.NUMPY:  # so that `view` works on them
            inputs = [np.asarray(array, order="C") for array in inputs]
        before = [_digest(array) for array in inputs]
        places = buffer_parameters(self._loaded, op, eager=False)
        buffers = {
            n: convert(Tensor.of(np.zeros(t.shape, t.dtype)))
            for n, t in places.items()
            if t.has_data
        }
        real = "float32" if convert is single else "float64"
        result = self._call(op, dialect, real, inputs, buffers)
        names = [name for name, _ in adapters.named_parts(result)]
        if adapters.in_other_places(names, [tensor.name for tensor in op.outputs]):
            raise Violation("its result has None in other places than its reference's")
        try:
            returned = outputs_of(op, result, ((places[name], buffers[name]) for name in buffers))
            for array in returned:
                dtypes.name_of(array.dtype)
        except AdumpError as error:
            raise AdumpError(
                f"the reference {self._name} does not fit {op.type}: {error}"
            ) from error
        written = {slot for slot, array in enumerate(inputs) if _digest(array) != before[slot]}
        # A reference that returns its results may use its inputs as scratch space.
        if returned and not op.changed_inputs:
            written.clear()
        if written or not returned:
            written.update(tensor.index for tensor in op.changed_inputs)
        kept = len(op.outputs)
        returned[kept:] = [
            a for a in returned[kept:] if not any(_is_same(a, inputs[at]) for at in written)
        ]
        if not (returned or written or op.outputs):
            written = set(range(len(inputs)))  # neither changed anything, and that is the check
        if not (returned or written):
            raise AdumpError(f"the reference {self._name} returned no array for {op.type}")
        found = {(False, position): array for position, array in enumerate(returned)}
        return found | {(True, slot): inputs[slot] for slot in sorted(written)}


def _expected(op: Operator, runs: _Runs, key: Hashable, result: Tensor | None) -> Expected:
    exact = runs.exact[key]
    if result is None or not result.has_data or result.shape != exact.shape:
        return Expected(Tensor.of(exact))
    if not dtypes.is_floating(result.dtype_name):
        # Quantising in float32 rightly lands a few elements on the other side of a step.
        if not np.array_equal(given := result.numpy(), exact):
            other = runs.trusted_results.get(key, exact)
            if result.dtype_name in quantising.TYPES:
                exact = quantising.either_side(op, lambda c: runs.converted(c)[key], given, exact)
            exact = np.where(given == other, other, exact) if other.shape == exact.shape else exact
        return Expected(Tensor.of(exact))
    computed, terms = working_precision(op, result), runs.longest_sum(key)
    factors = [tensor for tensor in op.inputs if dtypes.is_floating(tensor.dtype_name)]
    if len(factors) > 1 and terms > SHORT_SUM:
        factors = [tensor for tensor in factors if runs.is_summed(tensor, key)]
    how = Arithmetic(
        Kind.UNKNOWN,
        computed,
        dtypes.precision(result.dtype_name),
        terms,
        operand=_operand(op, exact) if terms <= _ELEMENTWISE_TERMS else None,
        multiplies=len(factors) > 1,
    )
    return rounded(runs, key, result, how)


def _operand(op: Operator, exact: Array) -> Array | None:
    """An elementwise function may cancel inside, as `x (1 + erf x)` does in its tail.

    Its error then follows its input, but never more than the largest result in the row.
    """
    floating = (t for t in op.inputs if dtypes.is_floating(t.dtype_name))
    sizes = [np.abs(single(t)) for t in floating if t.shape == exact.shape]
    if not sizes or not exact.ndim:
        return None
    row = np.abs(exact).max(-1, keepdims=True, initial=0)
    if not np.isfinite(row).all():
        row = np.abs(exact).max(-1, keepdims=True, initial=0, where=np.isfinite(exact))
    return np.asarray(_OPERAND_SHARE * np.fmin(reduce(np.fmax, sizes), row))


def _distance(op: Operator, results: Results) -> float:
    """The sum of the absolute errors of the recorded results, where they are finite."""
    return sum(
        float(np.nan_to_num(np.abs(widened(tensor) - exact), posinf=0).sum())
        for tensor, exact in zip(op.results, results.values(), strict=False)
        if tensor.has_data and tensor.shape == exact.shape and exact.dtype.kind in "fc"
    )


def _arrangement(
    op: Operator, exact: Mapping[Any, Array], options: Options
) -> Callable[[Mapping[Any, Array]], Arrays]:
    """A function that puts the unordered results of any run in the order of the recorded ones."""
    keys = [
        (False, at) for at in options.unordered if (False, at) in exact and at < len(op.outputs)
    ]
    keys.sort(key=lambda key: dtypes.is_floating(op.outputs[key[1]].dtype_name))  # exact ones lead
    order = None
    if keys:
        if not -exact[keys[0]].ndim <= options.axis < exact[keys[0]].ndim:
            raise AdumpError(f"the unordered output of {op.type} has no axis {options.axis}")
        given = [op.outputs[at].numpy() for _, at in keys]
        order = kernel_order([exact[key] for key in keys], given, options.axis)

    def arrange(results: Mapping[Any, Array]) -> Arrays:
        return {
            key: np.take_along_axis(array, order, options.axis)
            if order is not None and key in keys and array.shape == order.shape
            else array
            for key, array in results.items()
        }

    return arrange


def _digest(array: Array) -> str:
    return digests.digest([digests.bytes_of(array)], array.nbytes)


def _is_same(array: Array, other: Array) -> bool:
    """Whether two arrays are one, though it may have been a framework's tensor in between."""
    ours, theirs = ((a.ctypes.data, a.shape, a.strides, a.dtype) for a in (array, other))
    return ours == theirs
