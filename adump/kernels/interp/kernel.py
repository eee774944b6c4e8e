"""Interpolation by coefficients: out[b, l, s] = sum over r of coefficient[b, l, r] * x[b, r, s]."""

import sys
from typing import Any

import numpy as np

from adump.builders import active
from adump.kernels.interp import shapes
from adump.model import adapters, codes, threads
from adump.model.blocks import Shape
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, invalid
from adump.model.info import OperatorInfo, TensorDetails, TensorInfo, call_info
from adump.model.records import TensorType

# Below this many output elements, starting threads costs more than it saves.
_THREADED_FROM = 1 << 18
_HALF_BLOCK = 1 << 16


def interp_workspace_size(x: Any = None, coefficient: Any = None) -> int:
    """The bytes of workspace that a call needs. It is the same for all shapes."""
    if x is not None and coefficient is not None:
        _check(x, coefficient, None, None)
    return shapes.WORKSPACE_BYTES


def interp_with_coeff(
    x: Any, coefficient: Any, out: Any = None, workspace: Any = None, *, name: str = ""
) -> Any:
    """Estimate a channel on data symbols from its reference symbols.

    x is [batch, rsNum, totalSubcarrier], coefficient is [batch, interpLength, rsNum], and the
    result is [batch, interpLength, totalSubcarrier], all complex64 or all complex32. PyTorch
    tensors are multiplied on their device. Inside a capture the call records itself, under `name`
    if one is given.
    """
    from adump.builders import capturing  # it loads h5py, which a diff need not wait for

    recorder, name = capturing.current_recorder(), name or "interp_with_coeff"
    covered = active.COVERED.get() == shapes.OP_TYPE
    if recorder is None or covered or not recorder.wants(shapes.OP_TYPE, name):
        return _launch(x, coefficient, out, workspace)
    with recorder.op(_info(name, x, coefficient, out, workspace)) as launch:
        result = _launch(x, coefficient, out, workspace)
        if out is None:
            launch.add(_tensor(result, TensorType.OUTPUT, "out", 2, shapes.OUTPUT_AXES))
    return result


interp_with_coeff.__dict__["adump_type"] = shapes.OP_TYPE  # for a graph that runs it as a node


def on_numpy(x: Any, coefficient: Any) -> Any:
    return interp_with_coeff(adapters.to_numpy(x), adapters.to_numpy(coefficient))


def _tensor(
    value: Any, role: TensorType, name: str, slot: int, axes: tuple[str, ...]
) -> TensorInfo:
    return TensorInfo(value, role, name, args_offset=slot, details=TensorDetails(axes))


def _info(name: str, x: Any, coefficient: Any, out: Any, workspace: Any) -> OperatorInfo:
    given = (
        _tensor(x, TensorType.INPUT, "x", 0, shapes.X_AXES),
        _tensor(coefficient, TensorType.INPUT, "coefficient", 1, shapes.COEFFICIENT_AXES),
        _tensor(out, TensorType.OUTPUT, "out", 2, shapes.OUTPUT_AXES),
        _tensor(workspace, TensorType.WORKSPACE, "workspace", 3, ()),
    )
    sizes = dict(zip(("batch", "rsNum", "totalSubcarrier"), getattr(x, "shape", ()), strict=False))
    sizes.update(zip(["interpLength"], getattr(coefficient, "shape", ())[1:], strict=False))
    tensors = [info for info in given if adapters.is_tensor(info.tensor)]
    return call_info(shapes.OP_TYPE, name, tensors, sizes)


def _describe(name: str, value: Any) -> tuple[str, Shape]:
    if not adapters.is_tensor(value):
        raise invalid(name, type(value).__name__, "an array")
    return adapters.adapter_for(value).describe(value)[:2]


def _check(x: Any, coefficient: Any, out: Any, workspace: Any) -> Shape:
    dtype, x_shape = _describe("x", x)
    coefficient_dtype, coefficient_shape = _describe("coefficient", coefficient)
    shape = shapes.output_shape(x_shape, coefficient_shape)
    if dtype not in shapes.DTYPES or coefficient_dtype != dtype:
        raise AdumpError(
            f"x is {dtype} and coefficient is {coefficient_dtype}, but both must be complex64 or "
            "both complex32",
            codes.UNSUPPORTED_DTYPE,
        )
    if out is not None:
        out_dtype, out_shape = _describe("out", out)
        if (out_dtype, out_shape) != (dtype, shape):
            raise AdumpError(
                f"out is {out_dtype} {list(out_shape)}, but must be {dtype} {list(shape)}",
                codes.INPUT_MISMATCH if out_shape != shape else codes.UNSUPPORTED_DTYPE,
            )
    if workspace is not None:
        size = workspace.nbytes if adapters.is_tensor(workspace) else memoryview(workspace).nbytes
        if size < shapes.WORKSPACE_BYTES:
            raise invalid("the workspace's size", size, f"at least {shapes.WORKSPACE_BYTES} bytes")
    return shape


def _launch(x: Any, coefficient: Any, out: Any, workspace: Any) -> Any:
    shape = _check(x, coefficient, out, workspace)
    try:
        if any(map(_is_torch, (x, coefficient, out))):
            return _on_device(x, coefficient, out)
        return _on_host(np.asarray(x), np.asarray(coefficient), out, shape)
    except (ValueError, TypeError, RuntimeError, MemoryError) as error:
        raise AdumpError(f"the launch failed: {error}", codes.INTERNAL_ERROR) from error


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _on_device(x: Any, coefficient: Any, out: Any) -> Any:
    import torch

    given = {"x": x, "coefficient": coefficient} | ({} if out is None else {"out": out})
    places = {name: str(t.device) if _is_torch(t) else "NumPy" for name, t in given.items()}
    if len(set(places.values())) > 1:
        found = ", ".join(f"{name}: {place}" for name, place in places.items())
        raise AdumpError(
            f"the tensors must all be PyTorch's on one device, or all NumPy's ({found})",
            codes.INVALID_PARAMETER,
        )
    # complex32 accumulates in float32 and rounds once, as on the host.
    product = torch.bmm(coefficient.to(torch.complex64), x.to(torch.complex64))
    return product.to(x.dtype) if out is None else out.copy_(product)


def _on_host(x: Array, coefficient: Array, out: Array | None, shape: Shape) -> Array:
    if out is None:
        out = np.empty(shape, x.dtype)
    # One thread's results would otherwise be another's inputs.
    x, coefficient = (a.copy() if np.may_share_memory(a, out) else a for a in (x, coefficient))
    multiply = _multiply_halves if x.dtype.itemsize == 4 else np.matmul
    target = out
    viewable = all(a.dtype == np.complex64 and a.strides[2] == a.itemsize for a in (x, out))
    if viewable and not coefficient.imag.any():  # real weights, as usual, halve the arithmetic
        coefficient, x, target = coefficient.real.copy(), x.view(np.float32), out.view(np.float32)
    count = min(threads.available(), shape[0]) if out.size >= _THREADED_FROM else 1

    def run(part: int) -> None:
        rows = slice(shape[0] * part // count, shape[0] * (part + 1) // count)
        with np.errstate(all="ignore"):
            multiply(coefficient[rows], x[rows], target[rows])

    # BLAS would split each small product over threads; splitting the batches is much faster.
    for _ in threads.in_parallel(run, range(count)):
        pass
    return out


def _multiply_halves(coefficient: Array, x: Array, out: Array) -> None:
    """complex32, as a cube unit does it: accumulate in float32 and round once."""
    rows = max(_HALF_BLOCK // max(out[0].size, 1), 1)
    for start in range(0, len(out), rows):
        part = slice(start, start + rows)
        out[part] = coefficient[part].astype(np.complex64) @ x[part].astype(np.complex64)
