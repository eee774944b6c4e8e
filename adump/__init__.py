"""Record kernel runs into crash-safe dumps, and find which operator went wrong, where and why."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:  # `x as x` tells type checkers that x is exported
    from adump import kernels as kernels
    from adump import runtime as runtime
    from adump import testing as testing
    from adump.analysis.compare.comparison import Comparison as Comparison
    from adump.analysis.compare.comparison import compare as compare
    from adump.analysis.diffing import diff as diff
    from adump.analysis.precision.study import precision as precision
    from adump.analysis.results import DiffResult as DiffResult
    from adump.analysis.verdict.results import Verdict as Verdict
    from adump.builders.capturing import capture as capture
    from adump.builders.capturing import current_recorder as current_recorder
    from adump.builders.capturing import step as step
    from adump.builders.decorator import record as record
    from adump.builders.info_builder import OperatorInfoBuilder as OperatorInfoBuilder
    from adump.builders.recorder import Recorder as Recorder
    from adump.checking.check import check as check
    from adump.checking.results import CheckResult as CheckResult
    from adump.kernels.registry import reference as reference
    from adump.model.dump import Dump as Dump
    from adump.model.errors import AdumpError as AdumpError
    from adump.model.errors import AdumpWarning as AdumpWarning
    from adump.model.info import OperatorInfo as OperatorInfo
    from adump.model.info import TensorInfo as TensorInfo
    from adump.model.operator import Operator as Operator
    from adump.model.records import AddressType as AddressType
    from adump.model.records import DeviceInfo as DeviceInfo
    from adump.model.records import ExceptionInfo as ExceptionInfo
    from adump.model.records import Layout as Layout
    from adump.model.records import TensorType as TensorType
    from adump.model.tensor import Tensor as Tensor
    from adump.readers import open_dump

    open = open_dump

# Each name loads on first use, so that `adump --help` and a program that never captures stay quick.
_MODULES = {
    "analysis.compare.comparison": ("Comparison", "compare"),
    "analysis.diffing": ("diff",),
    "analysis.precision.study": ("precision",),
    "analysis.results": ("DiffResult",),
    "analysis.verdict.results": ("Verdict",),
    "builders.capturing": ("capture", "current_recorder", "step"),
    "builders.decorator": ("record",),
    "builders.info_builder": ("OperatorInfoBuilder",),
    "builders.recorder": ("Recorder",),
    "checking.check": ("check",),
    "checking.results": ("CheckResult",),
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
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}

__all__ = sorted([*_MODULE_OF, *_SUBPACKAGES])


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"adump.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'adump' has no attribute {name!r}")
    module = importlib.import_module(f"adump.{_MODULE_OF[name]}")
    return globals().setdefault(name, getattr(module, "open_dump" if name == "open" else name))


def __dir__() -> list[str]:
    return __all__
