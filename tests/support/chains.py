"""Generated chains of operators: a golden run, and one that rounds otherwise or has a fault."""

import ml_dtypes
import numpy as np

import adump
from tests.support.dumps import put

SHAPE = (6, 12, 12)


def _mix(x, w, other_order):
    return (x[..., ::-1].copy() @ w[::-1].copy()) if other_order else np.einsum("bij,jk->bik", x, w)


def _norm(x, w, other_order):
    scale = np.sqrt((np.abs(x) ** 2).mean(-1, keepdims=True)) + 0.5
    return x * (1 / scale) if other_order else x / scale


def _blend(x, w, other_order):
    return x + 0.3 * (w - x) if other_order else 0.7 * x + 0.3 * w


def _interp(x, w, other_order):
    return w @ x if other_order else np.einsum("blr,brs->bls", w, x)


KERNELS = {"Mix": _mix, "Norm": _norm, "Blend": _blend, "InterpByCoeff": _interp}
REFERENCES = {
    name: lambda x, w, f=KERNELS[name]: f(x, w, False) for name in ("Mix", "Norm", "Blend")
}


def _rounded(array, dtype):
    return array.view(np.float32).astype(dtype).astype(np.float32).view(array.dtype)


def _assign(out, key, values):
    out[key] = values
    return out


def _overflowed(y):
    with np.errstate(over="ignore"):
        return np.where(np.abs(y) > 65504, y.astype(np.float16), y)


def _moved(y, rng):
    axis = rng.integers(3)
    order = np.arange(SHAPE[axis])
    order[[0, 1, 2, 3, 5]] = 3, 5, 1, 0, 2
    return y.take(order, axis)


# The name of each fault: the explanation that it calls for, and what it does to a right output.
FAULTS = {
    "unwritten batches": (
        "never written",
        lambda y, r, **_: _assign(y, np.s_[r.integers(1, 6) :], 0),
    ),
    "unwritten tail": ("never written", lambda y, r, **_: _assign(y, np.s_[..., 8:], 0)),
    "conjugated": ("conjugated", lambda y, r, **_: y.conj()),
    "parts swapped": ("parts swapped", lambda y, r, **_: y.imag + 1j * y.real),
    "negated": ("negated", lambda y, r, **_: _assign(y, np.s_[2:], -y[2:])),
    "scaled": ("scaled", lambda y, r, **_: y * r.choice([0.5, 1.01, 0.999, 8])),
    "rolled": ("shifted", lambda y, r, **_: np.roll(y, r.choice([-2, -1, 1, 2]), r.integers(3))),
    "slid": ("shifted", lambda y, r, **_: np.pad(y, [(0, 0), (0, 0), (1, 0)])[..., :-1]),
    "permuted": ("permuted", lambda y, r, **_: _moved(y, r)),
    "transposed": ("transposed", lambda y, r, **_: y.swapaxes(1, 2).copy()),
    "repeated": ("repeated", lambda y, r, **_: np.tile(y[:, :4], (1, 3, 1))),
    "stale batch": ("repeated", lambda y, r, **_: _assign(y, 4, y[3])),
    "narrow output": ("lower precision", lambda y, r, **_: _rounded(y, ml_dtypes.bfloat16)),
    "narrow inputs": (
        "lower precision",
        lambda y, r, f, x, w: f(_rounded(x, np.float16), _rounded(w, np.float16)),
    ),
    "saturated": ("saturation", lambda y, r, **_: np.clip(y, *np.quantile(y, [0.1, 0.9]))),
    "overflowed": ("overflow", lambda y, r, **_: _overflowed(y)),
    "dropped term": (
        "dropped term",
        lambda y, r, f, x, w: f(x, _assign(w.copy(), np.s_[..., r.integers(12)], 0)),
    ),
    "other coefficients": ("another batch's coefficients", lambda y, r, f, x, w: f(x, w[[0] * 6])),
}
_COMPLEX = ("conjugated", "parts swapped", "dropped term", "other coefficients")
_REAL = ("saturated", "overflowed")


def write_chain(path, seed, fault=None, *, golden):
    """Write a chain, and return the index at which `fault` belongs."""
    rng = np.random.default_rng(seed)
    complex_ = fault in _COMPLEX or (fault not in _REAL and rng.random() < 0.4)
    dtype = np.complex64 if complex_ else np.float32
    if fault is None and not complex_:
        dtype = rng.choice([np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
    types = [str(name) for name in rng.choice(list(KERNELS)[: 3 + complex_], rng.integers(4, 9))]
    at = int(rng.integers(len(types)))
    scale = (
        1.0
        if np.dtype(dtype).itemsize == 2 or fault == "narrow inputs"
        else 10 ** rng.uniform(-4, 4)
    )
    if fault in _COMPLEX[2:]:
        types[at] = "InterpByCoeff"
    if fault == "overflowed":
        types[: at + 1], scale = ["Mix"] * (at + 1), 6e4

    def draw(shape, size):
        values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if complex_ else 0)
        return (values * size).astype(dtype)

    x = draw(SHAPE, scale)
    with adump.capture(path, overwrite=True) as recorder, np.errstate(all="ignore"):
        for index, op_type in enumerate(types):
            w = draw(SHAPE if op_type == "InterpByCoeff" else SHAPE[1:], 0.3)

            def kernel(x, w, op_type=op_type):
                wide = np.promote_types(x.dtype, np.float32)
                y = KERNELS[op_type](x.astype(wide), w.astype(wide), not golden)
                if not golden:  # as from a kernel that is off in the last bit of its accumulator
                    y = y * (1 + np.finfo(wide).eps * np.cos(np.arange(y.size))).reshape(SHAPE)
                return np.ascontiguousarray(y).astype(dtype)

            y = kernel(x, w)
            if fault and index == at and not golden:
                y = FAULTS[fault][1](y, np.random.default_rng(seed), f=kernel, x=x, w=w)
                y = np.ascontiguousarray(y, dtype)
            put(recorder, f"layer{index}", [x, w], [y], op_type)
            x = y
    return at


def judge(folder, seed, fault, with_references):
    """The result of diffing a chain against its golden run, and the planted index."""
    write_chain(folder / "golden.h5", seed, fault, golden=True)
    at = write_chain(folder / "run.h5", seed, fault, golden=False)
    known = {op.type for op in adump.open(folder / "run.h5").ops} if with_references else ()
    references = {name: function for name, function in REFERENCES.items() if name in known}
    return adump.diff(folder / "run.h5", folder / "golden.h5", references=references), at
