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
    from adump.builders.capturing import capture, current_recorder, step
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
_MODULES = {
    "analysis.compare.comparison": ("Comparison", "compare"),
    "analysis.diffing": ("diff",),
    "analysis.results": ("DiffResult",),
    "analysis.verdict.results": ("Verdict",),
    "builders.capturing": ("capture", "current_recorder", "step"),
    "builders.decorator": ("record",),
    "builders.info_builder": ("OperatorInfoBuilder",),
    "builders.recorder": ("Recorder",),
    "kernels.registry": ("reference",),
    "model.dump": ("Dump",),
    "model.errors": ("AdumpError", "AdumpWarning"),
    "model.info": ("OperatorInfo", "TensorInfo"),
    "model.operator": ("Operator",),
    "model.records": ("AddressType", "DeviceInfo", "ExceptionInfo", "Layout", "TensorType"),
    "model.tensor": ("Tensor",),
    "readers": ("open",),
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
    for module, names in _MODULES.items():
        if name in names:
            loaded = importlib.import_module(f"adump.{module}")
            return globals().setdefault(
                name, getattr(loaded, "open_dump" if name == "open" else name)
            )
    raise AttributeError(f"module 'adump' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
