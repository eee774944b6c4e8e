"""Writes CANN's files from the format's description, with no code of the reader's."""

import itertools
import math
import struct
from pathlib import Path

import numpy as np

TIME = 1766660000000000
NCHW, NHWC, ND, NC1HWC0, FRACTAL_Z, HWCN, FRACTAL_NZ = 0, 1, 2, 3, 4, 16, 29
FORMATS = {
    "NC1HWC0": 3,
    "FRACTAL_Z": 4,
    "C1HWNCoC0": 25,
    "FRACTAL_NZ": 29,
    "NDC1HWC0": 32,
    "FRACTAL_Z_3D": 33,
}
DATA_TYPES = {
    "float32": 1,
    "float16": 2,
    "int8": 3,
    "uint8": 4,
    "int16": 5,
    "uint16": 6,
    "int32": 7,
    "int64": 8,
    "uint32": 9,
    "uint64": 10,
    "bool": 11,
    "float64": 12,
    "complex64": 16,
    "complex128": 17,
}
CANN_CSV = """\
Input/Output,Index,Data Size,Data Type,Format,Shape,Max Value,Min Value,Avg Value,Count,\
Nan Count,Negative Inf Count,Positive Inf Count,l2norm
Input,0,640000,DT_FLOAT,NHWC,4x50x50x16,2.5,-1e-3,0.25,160000,1,2,3,40.5
Input,1,8,DT_INT64,ND,-,9007199254740993,9007199254740993,NA,1,0,0,0,NA
Output,0,512,DT_BF16,FRACTAL_NZ,1x1x16x16,inf,-inf,nan,256,0,1,1,inf
"""
MINDSPORE_CSV = """\
Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value
Mul,Default_Mul-op0,3,1,1733905446819790,input,0,24,float32,"(2,3)",1.5,-0.5,
Mul,Default_Mul-op0,3,1,1733905446819791,output,0,24,float32,"(6,)",3,0.25,
Less,Default_Less-op0,4,1,1733905446819792,output,0,1,bool,"()",True,False,
Mul,Default_Mul-op0,3,1,1733905446819793,input,0,24,float32,"(2,3)",7,6,
"""


def varint(number):
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def field(number, value):
    """One protobuf field. As in proto3, a zero or None is left out."""
    if value is None or value == 0:
        return b""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def dims(shape):
    return field(1, b"".join(map(varint, shape))) if shape else None


def tensor(data, /, **fields):
    """A tensor's entry: an array, or bytes of no type, with any of the header's fields changed."""
    if isinstance(data, bytes):
        return {"data": data, "size": len(data)} | fields
    about = {"dtype": DATA_TYPES[data.dtype.name], "shape": data.shape, "format": ND}
    return tensor(data.tobytes(), **about | fields)


def _entry(t, numbers):
    values = t.get("dtype"), t.get("format"), dims(t.get("shape")), t["size"]
    values += dims(t.get("original")), t.get("groups"), t.get("inline")
    values += t.get("address"), t.get("arg_index")
    return b"".join(map(field, numbers, values))


def encode(
    inputs=(),
    outputs=(),
    *,
    name="",
    buffers=(),
    workspaces=(),
    attrs=None,
    message="",
    version="2.0",
):
    inputs, outputs = (
        [t if isinstance(t, dict) else tensor(t) for t in group] for group in (inputs, outputs)
    )
    header = field(1, version)
    for t in outputs:
        origin = field(1, "origin") + field(4, t["origin"]) if "origin" in t else None
        ranges = b"".join(field(10, field(1, a) + field(2, b)) for a, b in t.get("ranges", ()))
        header += field(3, _entry(t, (1, 2, 3, 6, 7, 8, 5, 9, 12)) + field(4, origin) + ranges)
    for t in inputs:
        header += field(4, _entry(t, (1, 2, 3, 5, 6, 7, 4, 8, 10)) + field(11, t.get("input_type")))
    header += b"".join(field(5, field(3, len(data))) for data in buffers) + field(6, name or None)
    header += b"".join(field(7, field(1, k) + field(2, v)) for k, v in (attrs or {}).items())
    header += b"".join(field(8, field(3, len(data))) for data in workspaces)
    header += field(9, message or None)
    data = [t["data"] for t in [*inputs, *outputs]]
    return b"".join([struct.pack("<Q", len(header)), header, *data, *buffers, *workspaces])


def write(path, *groups, **parts):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode(*groups, **parts))
    return path


def file_name(name="op", task=2, *, type="Add", stream=7, time=None):
    return f"{type}.{name}.{task}.{stream}.{TIME + (task if time is None else time)}"


def ceil(count, size):
    return -(-count // size)


def stored_shape_and_position(layout, size, c0, groups=1):
    """A layout's stored shape, and where it puts the element whose indices are given by letter."""
    N, C, D, H, W = (size.get(letter, 1) for letter in "NCDHW")
    C1, N1 = ceil(C, c0), ceil(N, 16)
    if groups > 1:
        Co = N // groups
        E = min(math.lcm(math.lcm(C, c0) // C, math.lcm(Co, 16) // Co), groups)
        C1 = ceil(E * C, c0)

        def grouped(n, c, d, h, w):
            g = n // Co
            ci, co = g % E * C + c, g % E * Co + n % Co
            return ((g // E * C1 + ci // c0) * H + h) * W + w, co // 16, co % 16, ci % c0

        return (ceil(groups, E) * C1 * H * W, ceil(E * Co, 16), 16, c0), grouped
    return {
        "NC1HWC0": ((N, C1, H, W, c0), lambda n, c, d, h, w: (n, c // c0, h, w, c % c0)),
        "NDC1HWC0": ((N, D, C1, H, W, c0), lambda n, c, d, h, w: (n, d, c // c0, h, w, c % c0)),
        "FRACTAL_Z": (
            (C1 * H * W, N1, 16, c0),
            lambda n, c, d, h, w: ((c // c0 * H + h) * W + w, n // 16, n % 16, c % c0),
        ),
        "FRACTAL_Z_3D": (
            (D * C1 * H * W, N1, 16, c0),
            lambda n, c, d, h, w: (((d * C1 + c // c0) * H + h) * W + w, n // 16, n % 16, c % c0),
        ),
        "C1HWNCoC0": (
            (C1, H, W, N, c0, c0),
            lambda n, c, d, h, w: (c // c0, h, w, n, c % c0, c % c0),
        ),
    }[layout]


def to_device(array, layout, axes="", c0=16, groups=1):
    """`array` in a device layout, placed element by element, with 99 as the padding."""
    indices = itertools.product(*map(range, array.shape))
    if layout == "FRACTAL_NZ":
        *batch, M, K = np.atleast_2d(array).shape
        stored = np.full((*batch, ceil(K, c0), ceil(M, 16), 16, c0), 99, array.dtype)
        for index in indices:
            *b, m, k = index if array.ndim > 1 else (0, *index)
            stored[(*b, k // c0, m // 16, m % 16, k % c0)] = array[index]
        return stored
    size = dict(zip(axes, array.shape, strict=True))
    shape, position = stored_shape_and_position(layout, size, c0, groups)
    stored = np.full(shape, 99, array.dtype)
    for index in indices:
        at = dict(zip(axes, index, strict=True))
        stored[position(*(at.get(letter, 0) for letter in "NCDHW"))] = array[index]
    return stored


def laid_out(array, layout, axes="", c0=16, groups=1, **fields):
    stored = to_device(array, layout, axes, c0, groups)
    about = {"format": FORMATS[layout], "original": array.shape, "groups": groups * (groups > 1)}
    return tensor(stored, **about | fields)


def old_record(stream, task, *, core=0, dha=0, l2=0):
    record = bytearray(2048)
    for info, place, status in ((0, 512, dha), (128, 768, l2), (256, 1040, core)):
        if status:
            struct.pack_into("<3Q", record, info, 1, stream, task)
            struct.pack_into("<Q", record, place, status)
    struct.pack_into("<Q", record, 1032, 5)
    return bytes(record)


def new_record(stream, task, unit, rest, *, version=0, valid=1, context=0xFFFFFFFF):
    body = struct.pack(f"<{5 + len(rest)}Q", 1, stream, task, 0, context, *rest)
    return struct.pack("<6I", 0x5A5A5A5A, version, valid, unit, 0, len(body)) + body


def write_record(folder, record, time=50):
    name = file_name("Node_OpDebug", 0, type="Opdebug", stream=25, time=time)
    return write(Path(folder) / name, [], [np.frombuffer(record, np.uint8)], name="Node_OpDebug")
