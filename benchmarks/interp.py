"""The interpolation kernel against torch.bmm, and diffs of a usual and the largest legal call."""

import numpy as np
import torch

import adump
from adump.kernels import interp_with_coeff
from benchmarks.harness import diff_figures, figure, race, release_in, scratch


def operands(subcarriers):
    rng = np.random.default_rng(0)
    shapes = (1024, 4, 2 * subcarriers), (1024, 10, 8)
    return [rng.standard_normal(shape, np.float32).view(np.complex64) for shape in shapes]


def speed(weights):
    x, coefficient = operands(3276)
    if weights == "Wiener":
        coefficient = adump.kernels.wiener_coefficients((2, 5, 8, 11), 300, 0.01, 1024)
    out = np.zeros((1024, 10, 3276), np.complex64)
    tensors = [torch.from_numpy(array) for array in (coefficient, x, out)]
    taken = race(
        {
            "adump": lambda: interp_with_coeff(x, coefficient, out),
            "torch.bmm": lambda: torch.bmm(*tensors[:2], out=tensors[2]),
            "np.matmul": lambda: np.matmul(coefficient, x, out=out),
            "adump, allocating": lambda: interp_with_coeff(x, coefficient),
            "torch.bmm, allocating": lambda: torch.bmm(*tensors[:2]),
        },
        rounds=15,
        pause=0.2,
    )
    for name, seconds in taken.items():
        figure(f"[1024, 4, 3276], L = 10, {weights} weights: {name}", seconds * 1e3, "ms")
    for way in ("", ", allocating"):
        ratio = taken[f"adump{way}"] / taken[f"torch.bmm{way}"]
        figure(f"adump over torch.bmm{way}", ratio, "x", at_most=1.15)


def diffs(folder, subcarriers, release=None):
    x, coefficient = operands(subcarriers)
    out = np.matmul(coefficient, x)
    for name, code in (("correct", 0), ("faulty", 1)):
        out[1024 - 24 * code :] = 0
        with adump.capture(folder / "run.h5", overwrite=True):
            adump.record("InterpByCoeff")(lambda x, coefficient: out)(x, coefficient)
        title = f"diff of [1024, 4, {subcarriers}], {name}"
        diff_figures(title, [folder / "run.h5"], code, 500, None if code else release)


if __name__ == "__main__":
    speed("complex")
    speed("Wiener")
    with scratch() as folder:
        diffs(folder, 3276)
        diffs(folder, 32_760, release_in(folder))
