"""CANN's return codes, and what they mean."""

INVALID_PARAMETER = 100000
INPUT_MISMATCH = 100021
OUTPUT_MISMATCH = 100022
UNSUPPORTED_DTYPE = 100026
INTERNAL_ERROR = 500000
MODEL_EXECUTION_FAILED = 507011
STREAM_SYNC_TIMEOUT = 507046
EVENT_SYNC_TIMEOUT = 507047
DEVICE_MEMORY_ERROR = 507053

_MEANINGS = {
    0: "no error code",
    INVALID_PARAMETER: "invalid parameter",
    INPUT_MISMATCH: "the operator's input does not match",
    OUTPUT_MISMATCH: "the operator's output does not match",
    UNSUPPORTED_DTYPE: "unsupported data type",
    207001: "out of memory",
    207003: "AI Core overflow",
    207016: "vector core overflow",
    INTERNAL_ERROR: "internal error",
    MODEL_EXECUTION_FAILED: "model execution failed",
    507013: "system DMA error",
    507014: "AI Core timeout",
    507015: "AI Core exception",
    507016: "AI Core trap",
    507017: "AI CPU timeout",
    507018: "AI CPU exception",
    507034: "vector core timeout",
    507035: "vector core exception",
    507036: "vector core trap",
    STREAM_SYNC_TIMEOUT: "stream sync timeout",
    EVENT_SYNC_TIMEOUT: "event sync timeout",
    507048: "FFTS+ timeout",
    507049: "FFTS+ exception",
    507050: "FFTS+ trap",
    DEVICE_MEMORY_ERROR: "device memory error",
    507054: "HBM multi-bit ECC error",
}


def meaning(code: int) -> str:
    return _MEANINGS.get(code, "a code that adump does not know")
