"""The second corpus: 160 bugs, 20 in each of eight families, held out from adump's development.

It is model-written, kernels and labels alike, without sight of adump's source, its tests or the
first corpus. The mix of slips is the model's own estimate of what kernel authors get wrong.
"""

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

BUGS = [
    *interpolation.BUGS,
    *products.BUGS,
    *convolution.BUGS,
    *normalisation.BUGS,
    *softmax.BUGS,
    *attention.BUGS,
    *reductions.BUGS,
    *scatters.BUGS,
]
