"""Operators of devices that are not here, written into a dump as a capture would write them."""

from unittest import mock

import torch

import adump
from adump.builders.calls import split_arguments
from adump.builders.torch.schema import schema_of
from adump.kernels.registry import References
from adump.model.info import OperatorDetails, call_info


def _without_diagnosis():
    """Finding the cause of a fault takes far longer than the verdict."""
    with mock.patch("adump.analysis.schedule.tasks.diagnose", return_value=None):
        return adump.diff("run.h5").ops


def judged(op_type, arguments, results, precision="", **context):
    """The judgement of one operator. `results` are in the schema's order, with None for a gap."""
    results = results if isinstance(results, tuple | list) else [results]
    names = [f"result{at}" for at in range(len(results))] if len(results) > 1 else ["result"]
    if op_type.startswith("aten."):
        _, packet, overload = op_type.split(".")
        schema = schema_of(getattr(getattr(torch.ops.aten, packet), overload))
        names, arguments = schema.returns, {**schema.defaults, **arguments}
        names = [*names, "running_mean", "running_var"]
    tensors, plain = split_arguments(arguments, {})
    details = OperatorDetails(precision, context=context)
    info = call_info(op_type, "forged", tensors, plain, details)
    with adump.capture("run.h5", overwrite=True) as recorder, recorder.op(info) as launch:
        for name, value in zip(names, results, strict=False):
            if value is not None:
                launch.output(value.detach(), name)
    return _without_diagnosis()[0]


def assert_judges(op_type, arguments, results, spoil=None, **context):
    """The results match, `compute` gives their shapes, and each is a fault once it is spoilt."""
    results = list(results) if isinstance(results, tuple | list) else [results]
    found = judged(op_type, arguments, results, **context)
    assert found.verdict == "match", (found.reason, [r.comparison for r in found.results])
    with adump.open("run.h5") as dump:
        op = dump.ops[0]
        assert References().find(op).compute(op)[0].shape == op.results[0].shape
    for at in range(len(results)) if spoil is None else spoil:
        if results[at] is not None:
            wrong = [*results[:at], spoilt(results[at]), *results[at + 1 :]]
            assert judged(op_type, arguments, wrong, **context).verdict == "fault", at


def spoilt(tensor):
    """With its largest element halved."""
    flat = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
    at = flat.abs().argmax()
    flat[at] = flat[at] / 2
    return flat.view(tensor.shape)


def verdicts(run):
    """Each computing operator of a real run, with its judgement."""
    with adump.capture("run.h5", torch=True, overwrite=True):
        run()
    return [op for op in _without_diagnosis() if op.computes]
