"""Quantising with onnxruntime, and what its own debugger says of the result."""

from onnxruntime.quantization import CalibrationDataReader
from onnxruntime.quantization import qdq_loss_debug as debugger


class OneBatch(CalibrationDataReader):
    def __init__(self, feed):
        self._left = iter([feed])

    def get_next(self):
        return next(self._left, None)


def debugger_sqnr(plain, quantised, feed):
    """By kind and name: decibels against the tensor before quantising, and the float model's."""
    seen = []
    for path in (quantised, plain):
        debugger.modify_model_output_intermediate_tensors(path, watched := f"{path}.watched")
        seen.append(debugger.collect_activations(watched, OneBatch(feed)))
    activations = debugger.compute_activation_error(debugger.create_activation_matching(*seen))
    weights = debugger.compute_weight_error(debugger.create_weight_matching(plain, quantised))
    found = {("weight", name): (sqnr, sqnr) for name, sqnr in weights.items()}
    for name, sqnr in activations.items():
        found["activation", name] = sqnr["qdq_err"], sqnr["xmodel_err"]
    return found
