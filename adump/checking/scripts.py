"""Writing one case of a check as a pytest file that holds its inputs."""

import ast
import contextlib
import functools
import os
import pprint
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from adump.checking.cases import CONTIGUOUS, Case
from adump.checking.making import Maker
from adump.kernels.user_code.loading import absolute, name_of
from adump.model.errors import AdumpError
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.model.values import TensorRef, map_leaves

_TEMPLATE = """\
{about}

from functools import partial  # noqa: F401
from math import inf, nan  # noqa: F401
from pathlib import Path

import ml_dtypes  # noqa: F401
import numpy as np

from adump.testing import assert_kernel, load_function  # noqa: F401

HERE = Path(__file__).parent


def inputs():
    return {{
{arguments}
    }}


def test_{name}():
    assert_kernel(
{settings}
    )
"""


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Rerun:
    """What a check was called with."""

    maker: Maker
    kernel: Callable[..., Any] | str
    reference: Callable[..., Any] | str
    settings: Mapping[str, Any]

    def test(self, case: Case, about: str, folder: Path) -> str:
        op = self.maker.make(case)
        tensors = {(tensor.type, tensor.index): tensor for tensor in op.tensors}

        def written(leaf: Any) -> Any:
            if isinstance(leaf, TensorRef):
                return _Code(_array(tensors[leaf.type, leaf.index]))
            return leaf.item() if isinstance(leaf, np.generic) else leaf

        outputs = [tensor.name for tensor in op.outputs] if self.maker.signature.outputs else []
        arguments = [
            f"{name!r}: {map_leaves(written, value)!r},"
            for name, value in op.arguments.items()
            if name not in outputs
        ]
        settings = {
            "dtypes": case.dtype,
            "values": case.values,
            "layouts": {n: layout for n, layout in case.layouts.items() if layout != CONTIGUOUS},
            **{name: value for name, value in self.settings.items() if _is_set(value)},
        }
        lines = [f"{_named(function, folder)}," for function in (self.kernel, self.reference)]
        if outputs:
            lines.append(f'"{_axes(op.inputs)} -> {_axes(op.outputs)}",')
        lines += ["inputs=inputs,", *(f"{name}={value!r}," for name, value in settings.items())]
        return _TEMPLATE.format(
            about="\n".join(f"# {line}" for line in textwrap.wrap(f"{case}. {about}", 98)),
            arguments=textwrap.indent("\n".join(arguments), 8 * " "),
            name=self.maker.name,
            settings=textwrap.indent("\n".join([*lines, "trials=1,", "strict=True,"]), 8 * " "),
        )


def _is_set(value: Any) -> bool:
    """A tolerance of 0 is."""
    return value is not None and value is not False and value != ""


def _axes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{' '.join(map(str, t.shape))}:{t.dtype_name}" for t in tensors)


def _array(tensor: Tensor) -> str:
    if tensor.type is not TensorType.INPUT or not tensor.size:
        return f"np.zeros({tensor.shape}, {tensor.dtype_name!r})"
    values = pprint.pformat(tensor.numpy().tolist(), compact=True, width=84)
    values = values.replace("\n", "\n    ")
    return f"np.array(\n    {values},\n    {tensor.dtype_name!r},\n)"


def _named(function: Callable[..., Any] | str, folder: Path) -> str:
    """Code for the text by which a test in `folder` names a function."""
    if isinstance(function, functools.partial):
        bound = [*map(_literal, function.args)]
        bound += [f"{name}={_literal(value)}" for name, value in function.keywords.items()]
        return f"partial(load_function({_named(function.func, folder)}), {', '.join(bound)})"
    if (spec := name_of(function)) is None:
        raise AdumpError(
            f"a test cannot import {getattr(function, '__qualname__', function)}. Define it once, "
            "at the top of a file and outside any loop, or keep the case with write_dump"
        )
    source, colon, name = absolute(spec).rpartition(":")
    if not (colon and source.endswith(".py")):
        return repr(source + colon + name)
    return f"str(HERE / {os.path.relpath(source, folder)!r}) + {colon + name!r}"


def _literal(value: Any) -> str:
    with contextlib.suppress(SyntaxError, ValueError):
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    raise AdumpError(
        f"a test cannot spell out the {type(value).__name__} that functools.partial binds. Bind it "
        "in a function at the top of a file, or keep the case with write_dump"
    )
