"""`adump show --plot`: a picture of one tensor."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from adump.model import dtypes
from adump.model.blocks import boxes
from adump.model.dump import Dump
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.statistics import real_values
from adump.model.tensor import Tensor
from adump.report import plots
from adump.report.grid import Grid
from adump.report.operator_view import Key, sliced, spelled
from adump.storage.outputs import new_file

_KINDS = ("png", "svg", "pdf")
_MOST_SLICED = 1 << 26
_NONFINITE = "#00c853"


def plot_tensor(
    dump: Dump, op: Operator, tensor: Tensor | None, key: Key | None, path: Path, overwrite: bool
) -> None:
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _KINDS:
        raise AdumpError(f"{path} names no picture format; end it in .png, .svg or .pdf")
    tensor = tensor or next((t for t in (*op.results, *op.inputs) if t.has_data), None)
    if tensor is None:
        raise AdumpError(f"op {op.index} of {dump.path} has no tensor data to draw")
    title = f"op {op.index}  {op.name}  {tensor.title}  {tensor.signature}"
    if key is not None:
        items = zip(tensor.axes, [*key, *[slice(None)] * len(tensor.axes)], strict=False)
        axes = () if ... in key else tuple(axis for axis, at in items if isinstance(at, slice))
        tensor = Tensor.of(sliced(tensor, key, _MOST_SLICED), axes=axes)
        title += f"  at {spelled(key)}"
    if not tensor.size:
        raise AdumpError(f"{title} is empty, so there is nothing to draw")
    with new_file(path, overwrite, dump.files()) as scratch:
        scratch.write_bytes(plots.encode(draw(tensor, title), kind))


def draw(tensor: Tensor, title: str) -> Figure:
    """Each cell shows its value farthest from zero, so that no outlier is lost."""
    rank, complex_ = len(tensor.shape), dtypes.is_complex(tensor.dtype_name)
    row_axes = tuple(range(rank - 1))
    highs, lows, sums, nonfinite = (
        Grid(tensor.shape, row_axes, *rule)
        for rule in ((np.fmax, np.nan), (np.fmin, np.nan), (np.add, 0j), (np.maximum, 0.0))
    )
    for box in boxes(tensor.shape, [tensor.order]):
        block = tensor.read(box)
        values = real_values(np.ascontiguousarray(block)).reshape(block.shape)
        finite = np.isfinite(values)
        highs.add(box, np.where(finite, values, np.nan))
        lows.add(box, np.where(finite, values, np.nan))
        nonfinite.add(box, ~finite)
        if complex_:
            sums.add(box, np.where(finite, dtypes.widen(block), 0))
    figure = plots.new_figure(6.4 if complex_ else 4.2)
    panels = figure.subplots(2 if complex_ else 1, 1, squeeze=False)[:, 0]
    x, y = plots.axis_names(tensor.axes, rank, row_axes)
    low, high = (np.clip(grid.cells, -1e300, 1e300) for grid in (lows, highs))
    what = "magnitude" if complex_ else "value"
    _panel(panels[0], highs, low, high, nonfinite.cells > 0, what)
    marked = "  (green: NaN or infinite)" if nonfinite.cells.any() else ""
    plots.label(panels[0], title + marked, x, y if highs.rows > 1 else what)
    if complex_:
        phase = np.angle(sums.cells)
        _panel(panels[1], highs, phase, phase, nonfinite.cells > 0, "phase")
        plots.label(panels[1], "", x, y if highs.rows > 1 else "phase")
    return figure


def _panel(
    axes: Axes, grid: Grid, low: dtypes.Array, high: dtypes.Array, bad: dtypes.Array, what: str
) -> None:
    if grid.rows == 1:
        at = np.arange(high.size) * grid.columns / high.size
        axes.fill_between(at, low[0], high[0], color="#9ec5e0")
        for side in (low, high):
            axes.plot(at, side[0], ".-" if high.size < 64 else "-", color="#0969da", linewidth=1)
        for position in at[bad[0]]:
            axes.axvline(position, color=_NONFINITE)
        return
    cells = np.where(np.abs(low) > np.abs(high), low, high)
    top = np.pi if what == "phase" else float(np.nan_to_num(np.abs(cells)).max()) or 1.0
    signed = what == "phase" or bool((cells < 0).any())
    colours = "twilight" if what == "phase" else "RdBu_r" if signed else "magma"
    bottom = -top if signed else 0
    image = plots.draw_cells(axes, grid, cells, cmap=colours, vmin=bottom, vmax=top)
    plots.draw_cells(axes, grid, np.where(bad, 1, np.nan), cmap=ListedColormap([_NONFINITE]))
    axes.figure.colorbar(image, label=what, pad=0.015)
