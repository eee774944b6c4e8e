"""`adump pack`: loose files from a C harness, as one operator."""

import ast
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adump.cli import options
from adump.model.errors import AdumpError, invalid
from adump.report import text

if TYPE_CHECKING:
    from contextlib import ExitStack

    from adump.model.tensor import Tensor

_TENSOR = "[NAME=]FILE[:DTYPE][:SHAPE]"
_SHAPE = re.compile(r"[-\d\s,xX()\[\]]*|.*=.*")


@click.command()
@click.option("--type", "op_type", required=True, help="The operator's type, such as aten.mm.")
@click.option("--name", help="Its name (default: its type).")
@click.option("--input", "inputs", multiple=True, metavar=_TENSOR, help="An input; repeatable.")
@click.option(
    "--output",
    "outputs",
    multiple=True,
    required=True,
    metavar=_TENSOR,
    help="An output, likewise.",
)
@click.option("--dtype", help="The dtype of each raw file that is given without one.")
@click.option("--shape", help="Likewise the shape, as 8,2048 or with names, as row=8,column=2048.")
@click.option("--attr", "attrs", multiple=True, metavar="NAME=VALUE", help="Another argument.")
@click.option("--reference", metavar="NAME", help="The built-in operator that it should match.")
@click.option("--precision", help="A lower precision that it uses on purpose, such as tf32.")
@click.option("-o", "path", required=True, type=options.PATH, help="The dump to write.")
@options.overwrite_option
def pack(
    op_type: str,
    name: str | None,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    dtype: str | None,
    shape: str | None,
    attrs: tuple[str, ...],
    reference: str | None,
    precision: str | None,
    path: Path,
    overwrite: bool,
) -> None:
    """Turn .bin or .npy files into one operator, which `adump diff` can judge.

    A tensor is given as x.npy, x.bin:float16:8,2048 or weight=w.bin:float16:rows=8,columns=2048.
    """
    from contextlib import ExitStack

    from adump.kernels.references.named import JUDGED_AS, NamedReference
    from adump.model import dtypes
    from adump.model.dump import Dump
    from adump.model.operator import Operator
    from adump.model.records import TensorType
    from adump.storage.copy import write_copy
    from adump.storage.outputs import check_output

    why_not, built_in = "", None
    try:
        built_in = NamedReference.parse(reference or op_type)
        context = {JUDGED_AS: reference or op_type}
    except AdumpError as error:
        if reference:
            raise
        context, why_not = {}, str(error).partition("such as aten.mm.")[2]
    values = options.assignments("--attr", attrs, "NAME=VALUE")
    with ExitStack() as stack:
        files: list[Path] = []
        ins, outs = (
            tuple(
                replace(_read(word, dtype, shape, stack, files), type=role, index=index)
                for index, word in enumerate(words)
            )
            for role, words in ((TensorType.INPUT, inputs), (TensorType.OUTPUT, outputs))
        )
        check_output(path, overwrite, files)
        op = Operator(
            0,
            op_type,
            name or op_type,
            inputs=ins,
            outputs=outs,
            arguments={key: _literal(value) for key, value in values.items()},
            precision=dtypes.precision(precision).name if precision else "",
            context=context,
        )
        if built_in:
            built_in.check_reads(op, op.arguments)
        write_copy(Dump(files[0], "adump", [op]), path, overwrite=overwrite)
    lines = text.paragraph(f"wrote {path}: one operator of type {op_type}")
    for tensor in op.tensors:
        lines += text.field(tensor.label, f"{tensor.name}  {tensor.signature}".strip())
    if context:
        lines += text.field("next", text.command("diff", path), wrap=False)
    else:
        ways = f"pack it with --reference NAME, or diff with --reference {op_type}=file.py:function"
        lines += text.field("note", f"no built-in operator is called {op_type}; {ways}.{why_not}")
    options.echo(lines)


def _literal(value: str) -> Any:
    """A number, a truth value or a list of them; anything else is text."""
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return value


def _read(
    word: str, dtype: str | None, shape: str | None, stack: "ExitStack", files: list[Path]
) -> "Tensor":
    from adump.model import dtypes
    from adump.readers import open_dump

    file, *parts = [word] if Path(word).exists() else word.split(":")
    name, _, file = ("", "", file) if Path(file).exists() else file.rpartition("=")
    shapes = [part for part in parts if _SHAPE.fullmatch(part)]
    types = [part for part in parts if part not in shapes]
    if len(shapes) > 1 or len(types) > 1:
        raise invalid("a tensor", word, f"of the form {_TENSOR}")
    lengths = shapes[0] if shapes else shape
    axes: tuple[str, ...] = ()
    if lengths and "=" in lengths:
        named = options.assignments("a shape", lengths.split(","), "AXIS=LENGTH")
        axes, lengths = tuple(named), ",".join(named.values())
    files.append(Path(file))
    dump = stack.enter_context(open_dump(file, dtype=types[0] if types else dtype, shape=lengths))
    tensors = [tensor for op in dump.ops for tensor in op.tensors]
    if dump.problems or len(tensors) != 1:
        why = dump.problems[0] if dump.problems else f"it holds {len(tensors)} tensors, and not one"
        raise AdumpError(f"{file} cannot be packed: {why}")
    (tensor,) = tensors
    if tensor.dtype_name == dtypes.BYTES or not tensor.has_data:
        raise AdumpError(f"{file} does not say what it holds; write it as {file}:float16:8,2048")
    if parts:  # a file that describes itself ignores them
        _check_agrees(word, tensor, types, lengths if shapes else None)
    return replace(tensor, name=name, axes=axes if len(axes) == len(tensor.shape) else ())


def _check_agrees(word: str, tensor: "Tensor", types: list[str], lengths: str | None) -> None:
    from adump.readers.overrides import ANY, Overrides, fit_shape

    given = Overrides.parse(types[0] if types else None, lengths)
    shape = fit_shape(given.shapes.get(ANY, tensor.shape), tensor.size)
    if (given.dtypes.get(ANY, tensor.dtype_name), shape) != (tensor.dtype_name, tensor.shape):
        raise AdumpError(f"{word} holds {tensor.signature}; correct or leave out what follows ':'")
