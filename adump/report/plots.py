"""Figures, axes and labels for `adump show --plot`."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from adump.model.dtypes import Array
from adump.report.grid import Grid
from adump.report.text import clip, safe


def new_figure(height: float) -> Figure:
    return Figure((10.5, height), dpi=100, layout="constrained")


def encode(figure: Figure, kind: str = "png") -> bytes:
    out = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(out, format=kind, metadata={"Software": None} if kind == "png" else None)
    return out.getvalue()


def label(axes: Axes, title: str = "", x: str = "", y: str = "") -> None:
    """Set the title and axis labels. Text from a dump is never parsed as TeX."""
    axes.set_title(clip(safe(title), 110), loc="left", fontsize=10, parse_math=False)
    axes.set_xlabel(clip(safe(x), 60), parse_math=False)
    axes.set_ylabel(clip(safe(y), 36), parse_math=False)


def axis_names(axes: Sequence[str], rank: int, row_axes: Sequence[int]) -> tuple[str, str]:
    names = list(axes) if len(axes) == rank else [f"axis {axis}" for axis in range(rank)]
    rows = " by ".join(names[axis] for axis in row_axes) if len(row_axes) < 3 else "leading axes"
    return names[-1] if names else "", f"{rows}, flattened" if len(row_axes) > 1 else rows


def draw_cells(axes: Axes, grid: Grid, cells: Array, **style: Any) -> Any:
    extent = (-0.5, grid.columns - 0.5, grid.rows - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return axes.imshow(cells, aspect="auto", interpolation="nearest", extent=extent, **style)
