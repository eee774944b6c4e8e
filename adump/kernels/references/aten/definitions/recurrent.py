"""One direction of one layer of oneDNN's LSTM, which has no float64 kernel."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adump.kernels.bounds.kinds import Kind
from adump.kernels.references.aten.definitions.table import Results, defines, gradients, require

_LSTM = 2  # oneDNN's number for this kind of cell


def _lstm(
    reverse: bool,
    steps: Tensor,
    of_input: Tensor,
    of_hidden: Tensor,
    bias: Tensor,
    hidden: Tensor,
    cell: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Time is the first axis here, whatever `batch_first` says."""
    outputs = []
    for step in (steps.flip(0) if reverse else steps).unbind():
        gates = step @ of_input.T + hidden @ of_hidden.T + bias
        admit, forget, candidate, emit = gates.chunk(4, -1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = emit.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if reverse else outputs), hidden, cell


def _gate_terms(given: Mapping[str, Any], position: int) -> int:
    return int(given["input"].shape[-1] + given["hx_"].shape[-1])


def _gradient_terms(given: Mapping[str, Any], position: int) -> int:
    return int(max(given["input"].shape[:-1].numel(), len(given["weight1"])))


@defines("aten.mkldnn_rnn_layer", Kind.PRODUCT, terms=_gate_terms)
def layer(
    input: Tensor,
    weight0: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    weight3: Tensor,
    hx_: Tensor,
    cx_: Tensor,
    reverse: bool,
    batch_sizes: list[int],
    mode: int,
    has_biases: bool,
) -> Results:
    require(mode == _LSTM and not batch_sizes, "packed sequences, or cells other than LSTM")
    bias = weight2 + weight3 if has_biases else input.new_zeros(len(weight0))
    return _lstm(reverse, input, weight0, weight1, bias, hx_, cx_)


@defines("aten.mkldnn_rnn_layer_backward", Kind.PRODUCT, terms=_gradient_terms)
def layer_backward(
    input: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    weight3: Tensor,
    weight4: Tensor,
    hx_: Tensor,
    cx_tmp: Tensor,
    grad_output: Tensor | None,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    reverse: bool,
    batch_sizes: list[int],
    mode: int,
    has_biases: bool,
) -> Results:
    require(mode == _LSTM and not batch_sizes, "packed sequences, or cells other than LSTM")
    bias = weight3 + weight4 if has_biases else input.new_zeros(len(weight1))
    *of_inputs, of_bias, of_hidden, of_cell = gradients(
        partial(_lstm, reverse),
        (input, weight1, weight2, bias, hx_, cx_tmp),
        (grad_output, grad_hy, grad_cy),
    )
    return *of_inputs, of_bias, of_bias, of_hidden, of_cell
