"""The switches by which a program lets a backend compute in a lower precision."""

import sys
from typing import Any

import torch

from adump.builders.torch.schema import Schema
from adump.model.info import TensorInfo

_PRODUCTS = {
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "_addmm_activation", "_grouped_mm"),
    *("matmul", "matmul_backward", "linear", "linear_backward"),
}
_WITH_PRODUCTS_INSIDE = {
    *("_euclidean_dist", "_cdist_forward", "cdist", "_trilinear"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
}
_ON_NPU_CUBE = {  # only an NPU runs these whole, or these small ones on its matrix unit
    *("mv", "addmv", "scaled_dot_product_attention", "lstm", "gru", "lstm_cell", "gru_cell"),
}
_AFFECTED = {*_PRODUCTS, *_WITH_PRODUCTS_INSIDE, *_ON_NPU_CUBE, "_scaled_mm"}
_FIRST_NPU_WITH_FLOAT32 = 220  # the 910B1, in torch_npu's numbering of chips
_KEEP_DTYPE, _ALLOW_DOWN_PRECISION, _USE_FP16, _USE_HF32 = range(4)  # values of cube_math_type


def lowered_precision(schema: Schema, tensors: tuple[TensorInfo, ...]) -> str:
    """The lower precision that the program lets a float32 product use, such as cuDNN's TF32."""
    if not (tensors and (schema.base in _AFFECTED or "convolution" in schema.base)):
        return ""
    device = tensors[0].tensor.device.type
    if schema.base == "_scaled_mm" and device == "cuda":
        return "tf32"  # 8-bit tensor cores keep fewer bits than float32 while they add
    kind = "conv" if "convolution" in schema.base else "matmul"
    has_products = (
        kind == "conv" or schema.base in _PRODUCTS or schema.base in _WITH_PRODUCTS_INSIDE
    )
    has_products |= device == "npu" and schema.base in _ON_NPU_CUBE
    affected = (torch.float32, torch.complex64) if device == "cuda" else (torch.float32,)
    if not (has_products and tensors[0].tensor.dtype in affected):
        return ""
    backends = torch.backends
    owner: Any = getattr(torch, device, None)
    if device in ("cpu", "cuda"):
        on_cuda = backends.cudnn if kind == "conv" else backends.cuda
        owner = backends.mkldnn if device == "cpu" else on_cuda
    switches = getattr(owner, kind, owner)
    if (chosen := getattr(switches, "fp32_precision", None)) is not None:
        return {"tf32": "tf32", "bf16": "bfloat16"}.get(chosen, "")
    allowed = any(getattr(switches, name, False) for name in ("allow_tf32", "allow_hf32"))
    if device == "npu":
        return _on_npu(getattr(switches, "cube_math_type", None), allowed)
    return "tf32" if allowed else ""


def _on_npu(cube_math_type: Any, allow_hf32: bool) -> str:
    """`cube_math_type` overrides the other switches. HF32 has the precision of TF32."""
    native = getattr(sys.modules.get("torch_npu"), "_C", None)
    is_older = native is not None and native._npu_get_soc_version() < _FIRST_NPU_WITH_FLOAT32
    chosen = getattr(cube_math_type, "value", cube_math_type)
    if chosen not in (_KEEP_DTYPE, _ALLOW_DOWN_PRECISION, _USE_FP16, _USE_HF32):
        mode = native._npu_getOption("ACL_PRECISION_MODE") if native else None
        allow_fp16 = {b"allow_fp32_to_fp16": True, b"must_keep_origin_dtype": False}.get(
            mode or b"", is_older
        )
        if allow_fp16:
            chosen = _ALLOW_DOWN_PRECISION if allow_hf32 else _USE_FP16
        else:
            chosen = _USE_HF32 if allow_hf32 else _KEEP_DTYPE
    if chosen == _KEEP_DTYPE:
        return ""
    return "float16" if chosen == _USE_FP16 or is_older else "tf32"


def accumulation(schema: Schema, tensors: tuple[TensorInfo, ...]) -> dict[str, bool]:
    """For an operator's context: whether cuBLAS may add a 16-bit product's terms in that type."""
    if not (schema.base in _PRODUCTS and tensors and tensors[0].tensor.device.type == "cuda"):
        return {}
    name = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(tensors[0].tensor.dtype)
    if name is None:
        return {}
    switches = torch.backends.cuda.matmul
    reduces = getattr(switches, f"allow_{name}_reduced_precision_reduction")
    found = {"allow_reduced_precision_reduction": bool(reduces)}
    if name == "fp16":
        found["allow_fp16_accumulation"] = bool(getattr(switches, "allow_fp16_accumulation", False))
    return found
