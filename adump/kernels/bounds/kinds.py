"""The kinds of computation. A framework maps its operators onto these, and gets their bounds."""

from enum import Enum, auto


class Kind(Enum):
    EXACT = auto()  # moves, picks or converts values
    ONE_STEP = auto()  # one arithmetic operation, perhaps by way of a reciprocal
    POINTWISE = auto()  # a function of a few numbers
    SUM = auto()  # sums, means and scans
    PRODUCT = auto()  # built on sums of products, as a convolution or attention is
    GENERAL = auto()  # normalisations, softmax, losses and the rest
    UNKNOWN = auto()  # a user's function, which may be any of these
