"""CANN's numbers for data types and formats."""

from adump.model import dtypes
from adump.readers.overrides import AXIS_ORDERS

DATA_TYPES = dict(
    enumerate(
        """UNDEFINED FLOAT FLOAT16 INT8 UINT8 INT16 UINT16 INT32 INT64 UINT32 UINT64 BOOL DOUBLE
        STRING DUAL_SUB_INT8 DUAL_SUB_UINT8 COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16
        RESOURCE STRING_REF DUAL VARIANT BF16 INT4 UINT1 INT2 UINT2 COMPLEX32 HIFLOAT8 FLOAT8_E5M2
        FLOAT8_E4M3FN FLOAT8_E8M0 FLOAT6_E3M2 FLOAT6_E2M3 FLOAT4_E2M1 FLOAT4_E1M2 HIFLOAT4
        HIFLOAT4_SCALE""".split()  # noqa: SIM905
    )
)
FORMATS = dict(
    enumerate(
        """NCHW NHWC ND NC1HWC0 FRACTAL_Z NC1C0HWPAD NHWC1C0 FSR_NCHW FRACTAL_DECONV C1HWNC0
        FRACTAL_DECONV_TRANSPOSE FRACTAL_DECONV_SP_STRIDE_TRANS NC1HWC0_C04 FRACTAL_Z_C04 CHWN
        FRACTAL_DECONV_SP_STRIDE8_TRANS HWCN NC1KHKWHWC0 BN_WEIGHT FILTER_HWCK
        HASHTABLE_LOOKUP_LOOKUPS HASHTABLE_LOOKUP_KEYS HASHTABLE_LOOKUP_VALUE
        HASHTABLE_LOOKUP_OUTPUT HASHTABLE_LOOKUP_HITS C1HWNCoC0 MD NDHWC FRACTAL_ZZ FRACTAL_NZ NCDHW
        DHWCN NDC1HWC0 FRACTAL_Z_3D CN NC DHWNC FRACTAL_Z_3D_TRANSPOSE FRACTAL_ZN_LSTM FRACTAL_Z_G
        RESERVED ALL NULL ND_RNN_BIAS FRACTAL_ZN_RNN YUV YUV_A NCL FRACTAL_Z_WINO
        C1HWC0 FRACTAL_NZ_C0_16 FRACTAL_NZ_C0_32 FRACTAL_NZ_C0_2 FRACTAL_NZ_C0_4
        FRACTAL_NZ_C0_8""".split()  # noqa: SIM905
    )
) | {255: "MAX"}
WITH_C0 = "_C0_"  # between a layout's name and its C0, in the names of formats that fix it

# Formats in which the stored shape is the logical one.
PLAIN_FORMATS = frozenset(("ND", "MD", "NC", "CN", "NCL", "RESERVED", "ALL", "NULL", "MAX"))

_RENAMED = {
    "float": "float32",
    "double": "float64",
    "bf16": "bfloat16",
    "float8_e8m0": "float8_e8m0fnu",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e5m2": "float8_e5m2",
    **{f"q{name}": name for name in ("int8", "int16", "int32", "uint8", "uint16")},
}
# These pack several elements into a byte, in an order that is known only for UINT1.
_PACKED = ("int4", "uint4", "int2", "uint2", "int1", "uint1")


def is_unpadded(name: str) -> bool:
    """Whether a tensor of the format with this name, if any, holds only its own elements."""
    return name.upper() in (*PLAIN_FORMATS, *AXIS_ORDERS, "", "DEFAULTFORMAT")


def dtype_named(name: str) -> str | None:
    """adump's name for a type as CANN, MindSpore or PyTorch spell it; None if it has none."""
    name = name.lower().removeprefix("dt_").removeprefix("torch.")
    name = _RENAMED.get(name, name)
    return name if name in dtypes.ITEMSIZES and name not in (*_PACKED, dtypes.BYTES) else None
