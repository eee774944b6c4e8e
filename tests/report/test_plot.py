"""`adump show --plot`."""

import matplotlib.image
import numpy as np
import pytest

from tests.support.dumps import info, normal, write

MARKUP = "<b> $\\frac{$"


@pytest.mark.parametrize(
    "array",
    [
        np.array(1.0),
        np.arange(5),
        normal(0, 3, 400, 9),
        normal(0, 700, dtype="c8"),
        np.full((2, 2), np.nan),
        np.eye(3, dtype=bool),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_any_tensor_can_be_drawn(cli, array):
    assert cli("show", write("a.h5", info(MARKUP, [array])), 0, "--plot", "out.png").code == 0
    pixels = matplotlib.image.imread("out.png")
    green = np.count_nonzero(np.abs(pixels[..., :3] - [0, 200 / 255, 83 / 255]).sum(-1) < 0.01)
    assert (green > 100_000) == bool(np.isnan(array).any())
