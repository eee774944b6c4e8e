"""Record kernel runs into crash-safe dumps, and find which operator went wrong, where and why."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from adump import kernels, runtime, testing
    from adump.analysis.compare.comparison import Comparison, compare
    from adump.analysis.diffing import diff
    from adump.analysis.results import DiffResult
    from adump.analysis.verdict.results import Verdict
    from adump.builders.active import current as current_recorder
    from adump.builders.active import step
    from adump.builders.capturing import capture
    from adump.builders.decorator import record
    from adump.builders.info_builder import OperatorInfoBuilder
    from adump.builders.recorder import Recorder
    from adump.kernels.registry import reference
    from adump.model.dump import Dump
    from adump.model.errors import AdumpError, AdumpWarning
    from adump.model.info import OperatorInfo, TensorInfo
    from adump.model.operator import Operator
    from adump.model.records import AddressType, DeviceInfo, ExceptionInfo, Layout, TensorType
    from adump.model.tensor import Tensor
    from adump.readers import open_dump as open

# Each name loads on first use, so that `adump --help` and a program that never captures stay quick.
_EXPORTS = {
    "AddressType": "model.records",
    "AdumpError": "model.errors",
    "AdumpWarning": "model.errors",
    "Comparison": "analysis.compare.comparison",
    "DeviceInfo": "model.records",
    "DiffResult": "analysis.results",
    "Dump": "model.dump",
    "ExceptionInfo": "model.records",
    "Layout": "model.records",
    "Operator": "model.operator",
    "OperatorInfo": "model.info",
    "OperatorInfoBuilder": "builders.info_builder",
    "Recorder": "builders.recorder",
    "Tensor": "model.tensor",
    "TensorInfo": "model.info",
    "TensorType": "model.records",
    "Verdict": "analysis.verdict.results",
    "capture": "builders.capturing",
    "compare": "analysis.compare.comparison",
    "current_recorder": "builders.active:current",
    "diff": "analysis.diffing",
    "open": "readers:open_dump",
    "record": "builders.decorator",
    "reference": "kernels.registry",
    "step": "builders.active",
}
_SUBPACKAGES = ("kernels", "runtime", "testing")

__all__ = [
    "AddressType",
    "AdumpError",
    "AdumpWarning",
    "Comparison",
    "DeviceInfo",
    "DiffResult",
    "Dump",
    "ExceptionInfo",
    "Layout",
    "Operator",
    "OperatorInfo",
    "OperatorInfoBuilder",
    "Recorder",
    "Tensor",
    "TensorInfo",
    "TensorType",
    "Verdict",
    "capture",
    "compare",
    "current_recorder",
    "diff",
    "kernels",
    "open",
    "record",
    "reference",
    "runtime",
    "step",
    "testing",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"adump.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'adump' has no attribute {name!r}")
    module, _, attribute = _EXPORTS[name].partition(":")
    found = globals()[name] = getattr(importlib.import_module(f"adump.{module}"), attribute or name)
    return found


def __dir__() -> list[str]:
    return __all__
