"""The `adump` command. Subcommands import what they need when run, so that start-up is quick."""

import atexit
import gc
import os
import sys
import warnings
from typing import Any

import click

import adump
from adump.cli import (
    convert,
    demo,
    diff,
    export,
    ls,
    pack,
    precision,
    replay,
    run,
    show,
    shrink,
    verify,
    view,
)
from adump.model.errors import AdumpError, AdumpWarning
from adump.report.text import safe

_OBJECTS_PER_COLLECTION = 20_000  # with Python's 700, imports spend a fifth of their time on it


class _Group(click.Group):
    def main(self, args: Any = None, *rest: Any, **more: Any) -> Any:
        # The context's `obj` says whether this command is the whole process, or a program's call.
        return super().main(args, *rest, **{"obj": args is None, **more})

    def invoke(self, ctx: click.Context) -> Any:
        shown = warnings.showwarning

        def show_warning(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
            if issubclass(category, AdumpWarning):
                click.echo(f"adump: warning: {safe(message)}", err=True)
            else:
                shown(message, category, *rest, **more)

        warnings.showwarning = show_warning
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            sys.exit(130)
        except (AdumpError, OSError) as error:
            message = str(error)
        except MemoryError:
            message = "out of memory"
        except Exception as error:  # exit status 1 would say that the data differs
            if os.environ.get("ADUMP_DEBUG"):
                raise
            message = f"internal error, {error!r}; set ADUMP_DEBUG=1 for a traceback"
        finally:
            if not ctx.obj:
                warnings.showwarning = shown
        click.echo(f"adump: error: {safe(message)}", err=True)
        sys.exit(AdumpError.exit_code)


@click.group(
    cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(adump.__version__, prog_name="adump")
def main() -> None:
    """Record kernel runs, and find which operator went wrong, where and why.

    Exit status: 0 success; 1 a difference, a failed operator or damage was found; 2 the command
    could not run. Start with `adump demo`.
    """
    context = click.get_current_context()
    if context.invoked_subcommand != "run":  # its script's objects must end
        atexit.register(_skip_last_collection)
        if context.obj:
            gc.set_threshold(_OBJECTS_PER_COLLECTION)


def _skip_last_collection() -> None:
    """Collecting torch's objects takes 0.3 s. But Triton's bindings warn of any that are left."""
    if "triton" not in sys.modules:
        gc.freeze()


for _command in (
    convert.convert,
    convert.recover,
    demo.demo,
    diff.diff,
    export.export,
    ls.ls,
    pack.pack,
    precision.precision,
    replay.replay,
    run.run,
    show.show,
    shrink.shrink,
    verify.verify,
    view.view,
):
    main.add_command(_command)
