"""Noticing a store past the edge of a view, into the rest of the buffer that it is part of."""

from collections.abc import Mapping, Sequence

import torch

from adump.model.records import ExceptionInfo

_MARGIN = 1 << 20  # bytes that are watched on each side of a view; a whole buffer may be huge


class Surroundings:
    """The bytes around and between the elements that a kernel may write, as they are before it."""

    def __init__(self, written: Mapping[str, Sequence[torch.Tensor]]) -> None:
        self._views = [(n, t) for n, tensors in written.items() for t in tensors if _has_memory(t)]
        self._before = [
            (name, view, _window(view).clone())
            for name, view in self._views
            if not (view.is_contiguous() and view.nbytes == view.untyped_storage().nbytes())
        ]

    def overrun(self) -> ExceptionInfo | None:
        """What the kernel has changed there, if anything."""
        for name, view, before in self._before:
            places = (_window(view) != before).nonzero().flatten().cpu() + _span(view)[0]
            for _, other in self._views:
                if other.untyped_storage().data_ptr() == view.untyped_storage().data_ptr():
                    places = places[~_covers(other, places)]
            if len(places):
                offsets = torch.unique(places // view.itemsize) - view.storage_offset()
                message = (
                    f"it changed {len(offsets):,} elements outside {name}, in the buffer that "
                    f"{name} is a view of; the first is at {name} {int(offsets[0]):+}"
                )
                return ExceptionInfo(type="OutOfBounds", message=message)
        return None


def _has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return (
        is_plain and tensor.layout is torch.strided and bool(tensor.numel() and tensor.data_ptr())
    )


def _extent(view: torch.Tensor) -> tuple[int, int]:
    """The bytes of its buffer from its first element to its last."""
    first = int(view.storage_offset())
    last = first + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    return first * view.itemsize, (last + 1) * view.itemsize


def _span(view: torch.Tensor) -> tuple[int, int]:
    start, stop = _extent(view)
    return max(start - _MARGIN, 0), min(stop + _MARGIN, view.untyped_storage().nbytes())


def _window(view: torch.Tensor) -> torch.Tensor:
    whole = torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())
    return whole[slice(*_span(view))]


def _covers(view: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Which of these bytes of its buffer belong to its elements."""
    start, stop = _extent(view)
    own = torch.zeros((stop - start) // view.itemsize, dtype=torch.bool, device="cpu")
    own.as_strided(view.shape, view.stride()).fill_(True)
    inside = (start <= places) & (places < stop)
    return inside & own[((places - start) // view.itemsize).clamp(0, len(own) - 1)]
