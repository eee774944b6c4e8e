"""The first corpus: model-written bugs in tiled kernels, a module for each family."""

from . import (
    attention,
    convolution,
    interpolation,
    normalisation,
    products,
    reductions,
    scatters,
    softmax,
)

FAMILIES = (
    interpolation,
    products,
    convolution,
    normalisation,
    softmax,
    attention,
    reductions,
    scatters,
)
BUGS = [bug for family in FAMILIES for bug in family.BUGS]
