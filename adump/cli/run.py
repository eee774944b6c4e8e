"""`adump run`."""

import re
import sys
from pathlib import Path
from typing import Any

import click

from adump.cli import options
from adump.model.errors import AdumpError


class _Size(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]?)(i?)b?\s*", str(value).lower())
        if not match:
            self.fail(f"{value!r} is not a size such as 500000, 200MB or 2GiB", param, ctx)
        return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Options after a script belong to the script, but those after a model are adump's."""
        found, _, _ = self.make_parser(ctx).parse_args(list(args))
        ctx.allow_interspersed_args = str(found.get("target")).lower().endswith(".onnx")
        return super().parse_args(ctx, args)


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@options.output_option("The dump to write; {rank} and {pid} are filled in.")
@options.overwrite_option
@click.option("-m", "--module", is_flag=True, help="TARGET is a module, as for `python -m`.")
@click.option("--torch", is_flag=True, help="Record every PyTorch operator.")
@click.option("--torch-modules", is_flag=True, help="Record PyTorch modules instead.")
@click.option("--framework", "frameworks", multiple=True, help="Record a plug-in's operators.")
@click.option(
    "--mode",
    type=click.Choice(["full", "statistics", "exceptions", "flight"], case_sensitive=False),
    help="What to keep; full by default.",
)
@click.option(
    "--last",
    type=int,
    help="Keep only the last N operators, and write them at the first NaN or exception.",
)
@click.option("--memory", type=_Size(), help="Limit on tensors held in memory (default: 256MiB).")
@options.name_option
@options.type_option
@click.option("--step", "steps", help="Only these steps, such as '0|5|10-20'.")
@click.option("--train-step", "train_steps", help="PyTorch: only these training steps.")
@click.option("--token", "tokens", help="PyTorch: only the work on these generated tokens.")
@click.option("--rank", "ranks", help="Only these ranks; each process reads its rank from $RANK.")
@click.option(
    "--tensors",
    type=click.Choice(["all", "inputs", "outputs"], case_sensitive=False),
    help="Which tensors' data to store; the others get only a digest.",
)
@click.option("--poison", is_flag=True, help="Pre-fill outputs, to detect unwritten elements.")
@click.option("--sync", is_flag=True, help="fsync each record, to survive a power loss.")
@click.option("--max-bytes", type=_Size(), help="Stop capturing at this file size.")
@click.option("--inputs", type=options.PATH, help="ONNX: the model's inputs, as .npz.")
@click.option("--provider", help="ONNX: onnxruntime's execution provider.")
@click.option("--seed", type=click.IntRange(0), default=0, help="ONNX: the seed of random inputs.")
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="ONNX: a symbolic size.")
@click.option(
    "--optimised",
    type=click.Choice(["outputs", "nodes", "off"], case_sensitive=False),
    help="ONNX: what to record of a run with the optimiser on; its outputs by default.",
)
@click.argument("target")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    target: str,
    args: tuple[str, ...],
    output: Path,
    module: bool,
    torch: bool,
    torch_modules: bool,
    inputs: Path | None,
    provider: str | None,
    seed: int,
    dims: tuple[str, ...],
    optimised: str | None,
    **settings: Any,
) -> None:
    """Record an unmodified Python script, exiting with its status, or an ONNX model."""
    from adump.builders import scripts
    from adump.builders.capturing import capture
    from adump.storage.outputs import check_output

    settings = {name: value for name, value in settings.items() if value not in (None, ())}
    read = [Path(word) for word in (target, inputs, *args) if word]
    if target.lower().endswith(".onnx") and not module:
        from adump.builders.onnx.capture import OnnxRun

        if args or torch or torch_modules:
            raise AdumpError(f"{target} is a model, so it takes no arguments and no --torch")
        sizes = options.assignments("--dim", dims, "NAME=SIZE")
        if not all(size.isdecimal() for size in sizes.values()):
            raise AdumpError(f"--dim is {' '.join(dims)}, but each size must be a whole number")
        model = OnnxRun(Path(target), inputs, provider, seed, {k: int(v) for k, v in sizes.items()})
        check_output(output, settings["overwrite"], read)
        with capture(output, **settings) as recorder:
            model.record(recorder, optimised or "outputs")
        return
    if inputs or provider or dims:
        raise AdumpError("--inputs, --provider and --dim are for a .onnx model")
    if optimised:
        raise AdumpError("--optimised is for a .onnx model")
    if torch or torch_modules:
        settings["torch"] = "modules" if torch_modules else True
    program = scripts.Program(target, args, module, click.get_current_context().obj is True)
    check_output(output, settings["overwrite"], read)
    sys.exit(program.run(capture(output, **settings)))
