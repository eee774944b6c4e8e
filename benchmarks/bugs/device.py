"""What a kernel language provides: flat buffers, masked loads and stores, and narrow types."""

import ml_dtypes
import numpy as np

# What earlier kernels left in memory: in a fresh buffer, and past the end of any buffer.
LEFTOVERS = np.random.default_rng(0).normal(size=8191).astype(np.float32)


def cdiv(a, b):
    return -(-a // b)


def lanes(start, count):
    return start + np.arange(count)


def zeros(shape):
    return np.zeros(shape, np.float32)


def full(shape, value):
    return np.full(shape, value, np.float32)


def empty(size):
    return np.resize(LEFTOVERS, size)


def memory(x):
    """The flat buffer under a dense array, followed by its strides in elements."""
    return x.ravel(order="K"), *(stride // x.itemsize for stride in x.strides)


def load(buffer, offsets, mask=True, other=0):
    offsets = np.asarray(offsets)
    inside = (offsets >= 0) & (offsets < buffer.size)
    stray = LEFTOVERS[offsets % LEFTOVERS.size]
    values = np.where(inside, buffer[offsets % buffer.size], stray)
    return np.where(mask, values, other).astype(buffer.dtype)


def active(buffer, offsets, values, mask):
    """The lanes of a write that land in the buffer."""
    offsets, values, mask = np.broadcast_arrays(offsets, values, mask)
    mask = mask & (offsets >= 0) & (offsets < buffer.size)
    return offsets[mask], values[mask]


def store(buffer, offsets, values, mask=True):
    offsets, values = active(buffer, offsets, values, mask)
    buffer[offsets] = values


def atomic_add(buffer, offsets, values, mask=True):
    np.add.at(buffer, *active(buffer, offsets, values, mask))


def bf16(x):
    return np.asarray(x).astype(ml_dtypes.bfloat16).astype(np.float32)


def fp16(x):
    return np.asarray(x).astype(np.float16).astype(np.float32)


def tf32(x):
    """What a tensor core reads of a float32: 10 bits of the mantissa."""
    return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
