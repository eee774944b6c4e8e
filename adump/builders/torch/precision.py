"""The switches by which a program lets a backend compute in a lower precision."""

from typing import Any

import torch

from adump.builders.torch.schema import Schema
from adump.model.info import TensorInfo

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation"}


def lowered_precision(schema: Schema, tensors: tuple[TensorInfo, ...]) -> str:
    """The lower precision that the program lets a float32 product use, such as cuDNN's TF32."""
    kind = "conv" if "convolution" in schema.base else "matmul"
    is_product = kind == "conv" or schema.base in _PRODUCTS
    if not (is_product and tensors and tensors[0].tensor.dtype is torch.float32):
        return ""
    device, backends = tensors[0].tensor.device.type, torch.backends
    owner: Any = getattr(torch, device, None)
    if device in ("cpu", "cuda"):
        on_cuda = backends.cudnn if kind == "conv" else backends.cuda
        owner = backends.mkldnn if device == "cpu" else on_cuda
    switches = getattr(owner, kind, owner)
    if (chosen := getattr(switches, "fp32_precision", None)) is not None:
        return {"tf32": "tf32", "bf16": "bfloat16"}.get(chosen, "")
    allowed = any(getattr(switches, name, False) for name in ("allow_tf32", "allow_hf32"))
    return "tf32" if allowed else ""
