"""Activations, alone and as the last step of a fused product."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from adump.kernels.references.onnx.definitions.table import ONNX, defines, plus, uncovered
from adump.model.dtypes import Array


def _each(function: Callable[[float], float], x: Array) -> Array:
    values = np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size)
    return values.reshape(x.shape).astype(x.dtype)


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


@defines("Erf", ONNX)
def erf(x: Array) -> Array:
    return _each(math.erf, x)


@defines("Gelu")
@defines("Gelu", ONNX)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return np.asarray(x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)))
    if approximate != "none":
        raise uncovered(f"approximate={approximate!r}")
    return np.asarray(x / 2 * _each(math.erfc, -x / math.sqrt(2)))


@defines("BiasGelu")
def bias_gelu(x: Array, bias: Array) -> Array:
    return gelu(x + bias)


@defines("FastGelu")
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(plus(x, bias), approximate="tanh")


@defines("QuickGelu")
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return np.asarray(x * sigmoid(alpha * x))


_FUSED: dict[str, Callable[..., Array]] = {
    "": lambda x: x,
    "Clip": lambda x, low, high: np.clip(x, low, high),
    "Elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Relu": lambda x: np.maximum(x, 0),
    "Selu": lambda x, alpha, gamma: gamma * np.where(x < 0, alpha * np.expm1(x), x),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Tanh": np.tanh,
}


def activated(x: Array, name: str, parameters: Sequence[float]) -> Array:
    if name not in _FUSED:
        raise uncovered(f"the activation {name!r}")
    return _FUSED[name](x, *parameters)
