"""Right results that an NPU stores in another form than the CPU."""

from typing import Any

import torch

from adump.kernels.expected import Violation
from adump.kernels.references.aten.steps import Step

_POOL_ARGUMENTS = ("self", "kernel_size", "stride", "padding", "dilation", "ceil_mode")


def is_pool_mask(step: Step, dtype_name: str) -> bool:
    """Whether a max pool's indices are a bit mask in the NPU's own layout."""
    return step.base.startswith("max_pool2d_with_indices") and dtype_name.endswith("int8")


def cpu_arguments(step: Step) -> dict[str, Any]:
    """The arguments that the CPU's forward pass would have saved in another form."""
    given = step.arguments
    if "max_pool" in step.base and step.base.endswith("backward"):
        if is_pool_mask(step, str(given["indices"].dtype)):
            pool = {name: given[name] for name in _POOL_ARGUMENTS} | {
                "self": given["self"].double()
            }
            forward = torch.ops.aten.max_pool2d_with_indices.default
            # Values and indices together, so twice the size of the gradient.
            size = Step(step.op, forward, step.schema, pool).result_sizes()
            if size != 2 * given["grad_output"].numel():
                raise Violation("its gradient does not have the size of the pool's result")
            return {"indices": forward(**pool)[1]}
        if given["indices"].dtype is torch.int32:
            return {"indices": given["indices"].long()}
    if step.base == "native_batch_norm_backward" and given["train"]:
        saved = given["save_invstd"]
        if saved is not None and _is_variance(step, saved):
            return {"save_invstd": (saved.double() + given["eps"]).rsqrt().to(saved.dtype)}
    return {}


def device_results(
    step: Step, given: dict[str, Any], returned: Any, recorded: torch.Tensor | None
) -> Any:
    """Batch norm's results, with the variance as the third if the kernel's `recorded` one is."""
    if recorded is None or not _is_variance(step, recorded):
        return returned
    return *returned[:2], _variance(given["input"])


def saves_variance(step: Step) -> bool:
    """Whether this is a batch norm in training on a device that may save the variance."""
    training = step.arguments.get("training", step.arguments.get("train"))
    on_npu = str(step.op.context.get("device")).startswith("npu")
    return bool(on_npu and training and "native_batch_norm" in step.base)


def _variance(values: torch.Tensor) -> torch.Tensor:
    return values.transpose(0, 1).flatten(1).double().var(1, correction=0)


def _is_variance(step: Step, saved: torch.Tensor) -> bool:
    """NPU kernels differ in this, so the nearer of the two readings counts."""
    if not saves_variance(step):
        return False
    variance = _variance(step.arguments["input"])
    if saved.shape != variance.shape:
        return False
    inverse = (variance + step.arguments["eps"]).rsqrt()
    return bool((saved - variance).abs().nansum() < (saved - inverse).abs().nansum())
