"""The shapes and types that interpolation by coefficients accepts, as CANN defines them."""

from adump.model.blocks import Shape
from adump.model.codes import INPUT_MISMATCH
from adump.model.errors import AdumpError

OP_TYPE = "InterpByCoeff"
OP_TYPES = (OP_TYPE, "InterpByCoeffOperation")
DTYPES = ("complex64", "complex32")
MAX_BATCH = 1024
REFERENCE_SYMBOLS = (2, 4)
MAX_SUBCARRIERS = 32_760
SLOT_SYMBOLS = 14
WORKSPACE_BYTES = 2_621_440
X_AXES = ("batch", "reference symbol", "subcarrier")
COEFFICIENT_AXES = ("batch", "symbol", "reference symbol")
OUTPUT_AXES = ("batch", "symbol", "subcarrier")


def product_shape(x: Shape, coefficient: Shape) -> Shape:
    """The output's shape, if the two can be multiplied at all."""
    if len(x) != 3 or len(coefficient) != 3:
        cause = "both must have three axes"
    elif (coefficient[0], coefficient[2]) != x[:2]:
        cause = "their batch and rsNum must agree"
    else:
        return x[0], coefficient[1], x[2]
    raise _mismatch(x, coefficient, cause)


def output_shape(x: Shape, coefficient: Shape) -> Shape:
    """The output's shape, if the call is also within CANN's limits."""
    batch, length, subcarriers = shape = product_shape(x, coefficient)
    if not 1 <= batch <= MAX_BATCH:
        cause = f"batch must be 1 to {MAX_BATCH}"
    elif x[1] not in REFERENCE_SYMBOLS:
        cause = "rsNum must be 2 or 4"
    elif subcarriers > MAX_SUBCARRIERS:
        cause = f"totalSubcarrier must be at most {MAX_SUBCARRIERS}"
    elif length > SLOT_SYMBOLS:
        cause = f"interpLength must be 0 to {SLOT_SYMBOLS}"
    else:
        return shape
    raise _mismatch(x, coefficient, cause)


def _mismatch(x: Shape, coefficient: Shape, cause: str) -> AdumpError:
    return AdumpError(
        f"x [batch, rsNum, totalSubcarrier] is {list(x)} and coefficient "
        f"[batch, interpLength, rsNum] is {list(coefficient)}, but {cause}",
        INPUT_MISMATCH,
    )
