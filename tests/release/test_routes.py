"""The same operator gets the same verdict through ATen, ONNX and a user's reference."""

import numpy as np
import pytest

from tests.support.routes import OPERATIONS, ROUTES, judge


def spoil_last(y, value):
    y.flat[-1] = value
    return y


CHANGES = {
    "none": (lambda y: y, "match"),
    "a scale": (lambda y: y * 1.05, "fault"),
    "one element": (lambda y: spoil_last(y, y.flat[-1] + 0.5), "fault"),
    "a NaN": (lambda y: spoil_last(y, np.nan), "fault"),
    "another shape": (lambda y: y[None], "fault"),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_route_gives_the_same_verdict(name, change, dtype, verdicts_only):
    operation, (changed, verdict) = OPERATIONS[name], CHANGES[change]
    inputs = operation.inputs(dtype)
    output = changed(operation.function(*(x.astype("f4") for x in inputs))).astype(dtype)
    found = {route: judge(route, operation, inputs, output).verdict for route in ROUTES}
    assert found == dict.fromkeys(ROUTES, verdict)
