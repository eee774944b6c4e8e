"""The report's pictures."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from adump.analysis.compare.elements import ElementCheck
from adump.analysis.compare.error_map import EDGES, ErrorMap, Grid
from adump.analysis.verdict.results import OpResult, Verdict
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.report.text import clip, safe

COLOURS = {
    Verdict.UNCHECKED: "#8a8f98",
    Verdict.MATCH: "#1a7f64",
    Verdict.INHERITED: "#c77700",
    Verdict.UNMATCHED: "#7a4fc9",
    Verdict.FAULT: "#c81e1e",
    Verdict.FAILED: "#1f2328",
}
_CROWDED = 300  # from this many operators on, all but faults and failures get small markers
_HEAT_RANGE = 1e-2, 1e6
_MARKERS = dict(zip(COLOURS, "|o^DXs", strict=True))
# Blues within the tolerance and a jump to warm colours past it, from 1e-2 to 1e6 times.
_HEAT = LinearSegmentedColormap.from_list(
    "heat",
    [(0, "#f7fafc"), (0.25, "#9ec5e0"), (0.2501, "#ffb000"), (0.6, "#d7301f"), (1, "#4a0008")],
)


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


def overview(ops: Sequence[OpResult]) -> Figure:
    """Plot error against operator order. Zero, infinite and missing errors go at the edges."""
    figure = new_figure(3.1)
    axes = figure.subplots()
    ratios = [op.ratio for op in ops]
    powers = [math.log10(ratio) for ratio in ratios if ratio and ratio < math.inf]
    low = max(math.floor(min([*powers, -1])), -8)
    high = min(math.ceil(max([*powers, 1])), 12)
    rim = max((high - low) / 6, 0.5)

    def height(op: OpResult, ratio: float | None) -> float:
        if ratio is None and op.verdict in (Verdict.UNCHECKED, Verdict.UNMATCHED):
            return low - 2 * rim
        if ratio is None or ratio == math.inf:
            return high + rim
        return min(max(math.log10(ratio), low), high) if ratio else low - rim

    within = " within its rank" if len({op.rank for op in ops}) > 1 else ""
    for verdict, colour in COLOURS.items():
        chosen = [(op, r) for op, r in zip(ops, ratios, strict=True) if op.verdict is verdict]
        if chosen:
            size = 7 if verdict in (Verdict.FAULT, Verdict.FAILED) or len(ops) < _CROWDED else 2.5
            xs, ys = [op.position for op, _ in chosen], [height(*item) for item in chosen]
            name = f"{verdict} ({len(chosen):,})"
            axes.plot(xs, ys, _MARKERS[verdict], color=colour, markersize=size, label=name)
    axes.axhline(0, color="#57606a", linewidth=1, linestyle="--")
    ticks = sorted({0, *range(0, high + 1, math.ceil(rim)), *range(0, low - 1, -math.ceil(rim))})
    words = ["no figure", "exact", *(f"$10^{{{t}}}$" if t else "limit" for t in ticks), "unbounded"]
    axes.set_yticks([low - 2 * rim, low - rim, *ticks, high + rim], words)
    axes.set_ylim(low - 2.6 * rim, high + 1.6 * rim)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#eaeef2")
    label(axes, x=f"operator order{within}", y="error / tolerance")
    if ops:
        figure.legend(loc="outside right upper", frameon=False)
    return figure


def heat_map(found: ErrorMap, grid: Grid, names: tuple[str, str], title: str) -> Figure:
    figure = new_figure(3.2 if grid.rows > 1 else 1.9)
    axes = figure.subplots()
    cells = grid.cells.clip(*_HEAT_RANGE)
    image = draw_cells(axes, grid, cells, cmap=_HEAT, norm=LogNorm(*_HEAT_RANGE))
    if found.worst:
        spot = grid.place(found.worst[0].index)
        axes.plot(
            *spot, "o", markersize=15, markerfacecolor="none", color="#00b7ff", mew=2, clip_on=False
        )
    figure.colorbar(image, label="error / tolerance", extend="max", pad=0.015)
    label(axes, title, *names)
    return figure


def error_histogram(found: ErrorMap) -> Figure:
    figure = new_figure(2.3)
    axes = figure.subplots()
    colours = [COLOURS[Verdict.FAULT if edge >= 0 else Verdict.MATCH] for edge in EDGES[:-1]]
    axes.bar(10 ** EDGES[:-1], found.histogram, np.diff(10**EDGES), align="edge", color=colours)
    axes.set_ylim(0.5, 2 * max(found.histogram.max(), 5))
    axes.set(xscale="log", yscale="log")
    axes.axvline(1, color="#57606a", linewidth=1, linestyle="--")
    axes.spines[["top", "right"]].set_visible(False)
    title = f"The outer bars take in all beyond them; {found.exact:,} elements are exact"
    label(axes, title, "error / tolerance", "elements")
    return figure


def channel(check: ElementCheck, batch: int) -> Figure:
    """One batch of an interpolation, as magnitude and phase over symbols and subcarriers."""
    figure = new_figure(4.6)
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    sides = {
        name: np.asarray(dtypes.widen(tensor[batch]), np.complex128)
        for name, tensor in (("actual", check.actual), ("expected", check.expected))
    }
    sizes = np.abs(sides["expected"])
    top = sizes[np.isfinite(sizes)].max(initial=0) or 1
    styles = {
        "magnitude": (np.abs, {"cmap": "viridis", "vmin": 0, "vmax": top}),
        "phase": (np.angle, {"cmap": "twilight", "vmin": -np.pi, "vmax": np.pi}),
    }
    for row, (what, (function, style)) in zip(panels, styles.items(), strict=True):
        for axes, (name, values) in zip(row, sides.items(), strict=True):
            image = axes.imshow(function(values), aspect="auto", interpolation="nearest", **style)  # type: ignore[operator]
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
            x, y = "subcarrier" if what == "phase" else "", "symbol" if name == "actual" else ""
            label(axes, f"{name} {what}, batch {batch}", x, y)
        figure.colorbar(image, ax=row, pad=0.015)
    return figure
