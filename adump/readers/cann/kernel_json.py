"""The dtypes of an exception dump's tensors, from the kernel's `.json` beside it."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adump.model.errors import collecting
from adump.model.limits import MAX_NESTING
from adump.readers import folders, payloads
from adump.readers.cann import types as cann_types
from adump.readers.cann.header import FileHeader, text
from adump.readers.cann.names import FileName

_LAST_TENSOR_TYPE = 2  # an input of a higher `input_type` is tiling data, or the like
_STATED = re.compile(r"kernel[ _]?name\s*[=:]\s*[\"'\[]?(\w+)", re.IGNORECASE)
_VARIANT = r"(_+(kernel)?[0-9]+|_mix_ai[cv])*"  # a launch may add a tiling key or a kind of core

Slots = list[tuple[int, str]]  # each tensor's index among the kernel's, and its dtype


@dataclass(frozen=True, slots=True)
class Kernel:
    file: str
    names: tuple[str, ...]
    inputs: Slots
    outputs: Slots

    def is_named_in(self, *texts: str) -> bool:
        return bool(self.longest_name_in(*texts))

    def longest_name_in(self, *texts: str) -> int:
        """The length of its longest name that stands there as a word, or 0."""
        joined = " ".join(texts)
        found = (n for n in self.names if re.search(rf"\b{re.escape(n)}{_VARIANT}\b", joined))
        return max(map(len, found), default=0)

    def dtypes(self, header: FileHeader) -> dict[str, str]:
        """By keys such as `input0`. Tensors whose place in the kernel is in doubt are left out."""
        found = {}
        inputs = [item for item in header.fields.inputs if item.input_type <= _LAST_TENSOR_TYPE]
        for word, slots, items, listed in (
            ("input", self.inputs, inputs, header.fields.inputs),
            ("output", self.outputs, header.fields.outputs, header.fields.outputs),
        ):
            names = iter(_in_order(slots, [item.arg_index for item in items]))
            for at, item in enumerate(listed):
                is_tensor = word == "output" or item.input_type <= _LAST_TENSOR_TYPE
                if is_tensor and (dtype := cann_types.dtype_named(next(names))):
                    found[f"{word}{at}"] = dtype
        return found


def read_kernels(folder: Path, follow_links: bool, problems: list[str]) -> list[Kernel]:
    kernels = []
    for path in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]")):
        with collecting(problems), payloads.parsing(path, "valid JSON"):
            if folders.has_file(folder, path, follow_links):
                match about := json.loads(payloads.small_file(path)):
                    case {"supportInfo": dict(support)}:
                        names = path.stem, about.get("kernelName"), about.get("binFileName")
                        known = tuple(name for name in names if name and isinstance(name, str))
                        inputs, outputs = (
                            list(_slots(support.get(k))) for k in ("inputs", "outputs")
                        )
                        kernels.append(Kernel(path.name, known, inputs, outputs))
    return kernels


def candidates(
    kernels: Sequence[Kernel], name: FileName, header: FileHeader, others: Sequence[str]
) -> list[Kernel]:
    """The kernels that a dump may be of: the one that it names or, if it does not say which
    kernel failed, all that no other dump names."""
    message = text(header.fields.dfx_message)
    stated = _STATED.findall(message) + ([name.name] if "core_id" in dict(name.details) else [])
    texts = stated or [name.type, name.name, text(header.fields.op_name), message]
    fits = [kernel.longest_name_in(*texts) for kernel in kernels]
    if stated or any(fits):  # one kernel's name may be the start of another's
        return [kernel for kernel, fit in zip(kernels, fits, strict=True) if 0 < fit == max(fits)]
    return [kernel for kernel in kernels if not kernel.is_named_in(*others)]


def _slots(entry: Any, depth: int = 0) -> Iterator[tuple[int, str]]:
    match entry:
        case {"index": index, "dtype": str(dtype)}:
            yield int(index), dtype
        case list() if depth < MAX_NESTING:
            for item in entry:
                yield from _slots(item, depth + 1)


def _in_order(slots: Slots, arguments: list[int]) -> list[str]:
    """A dtype, or nothing, for each dumped tensor, given its position among the kernel's arguments.

    A dump leaves out null tensors and spreads out lists, so a position in it is not yet an index.
    """
    slots = sorted(slots, key=lambda slot: slot[0])
    if len(slots) == len(arguments):
        return [dtype for _, dtype in slots]
    by_index: dict[int, str] = {}
    for index, dtype in slots:
        by_index[index] = dtype if by_index.get(index, dtype) == dtype else ""
    if len(by_index) == len(arguments):
        return list(by_index.values())
    if len(set(arguments)) > 1 and slots:
        return [by_index.get(at - arguments[0] + slots[0][0], "") for at in arguments]
    if len(arguments) > max(by_index, default=0) or len(set(by_index.values())) == 1:
        return [by_index.get(at, "") for at in range(len(arguments))]
    return [""] * len(arguments)
