"""Finding generated tokens in a program that does not announce them.

A generation is a series of calls of one model, each of which continues the token ids of the one
before: by a single column, as with a cache, or by repeating them with one more. Between two calls
the program picks a token. A token's operators reach from its call to the next one.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from adump.builders.recorder import Recorder
from adump.builders.torch import frames
from adump.builders.torch.calls import tensors_in
from adump.model import torch_adapter
from adump.model.dtypes import Array
from adump.model.structure import StepKind
from adump.model.values import leaves
from adump.storage.records import Progress

PICKING = frozenset({"argmax", "max", "multinomial", "topk", "sort"})
_RANKING = ("topk", "sort")  # what is picked after these may be a rank, and not an id
_ID_TYPES = (torch.int64, torch.int32)


@dataclass(slots=True)
class _Token:
    id: int
    number: int
    start: int
    model: int  # its `id`
    given: Array | None  # the ids that the model got, a row for each sequence
    prompt: Array | None  # those of token 0
    found: bool  # until then it is a guess
    trusted: bool = True  # its pick is the token's id
    vocabulary: int = 0  # the last axis of the latest result
    chose: bool = False
    picked: tuple[int, ...] = ()


class Tokens(threading.local):
    """Each thread has its own generation."""

    _token: _Token | None = None

    def __init__(self, recorder: Recorder, new_id: Callable[[], int], sees_operators: bool) -> None:
        self._recorder = recorder
        self._new_id = new_id
        self._sees_operators = sees_operators

    @property
    def number(self) -> int | None:
        return None if self._token is None else self._token.number

    @property
    def found_number(self) -> int | None:
        """As `number`, but None while it is only a guess that this is a generation."""
        return self.number if self._token and self._token.found else None

    def model_called(self, model: Any, given: Mapping[str, Any]) -> None:
        ids, last = _ids(given), self._token
        announced = any(frame.f_code.co_name == "generate" for frame in frames.outwards())
        if ids is None and (not announced or (last and not last.chose)):
            return
        now = self._recorder.position
        if last and ids is not None and self._continues(last, model, ids, announced):
            new = tuple(ids[:, -1].tolist())
            self._write(last, now, new)
            token = _Token(self._new_id(), last.number + 1, now, id(model), ids, last.prompt, True)
            token.trusted = last.picked == new
        elif (
            last
            and announced
            and last.found
            and not (last.number or last.chose)
            and (last.model != id(model))
        ):
            token = _Token(last.id, 0, last.start, id(model), ids, ids, True)  # after an encoder
        else:
            token = _Token(self._new_id(), 0, now, id(model), ids, ids, False)
            token.found = announced and ids is not None
        self._token = token
        if token.found:
            self._write(token, None, ())

    def model_returned(self, result: Any) -> None:
        if (token := self._token) and not token.chose:
            tensors = [tensor for _, tensor in tensors_in([("", result)]) if not tensor.is_nested]
            widths = [t.shape[-1] for t in tensors if t.is_floating_point() and t.dim()]
            token.vocabulary = max(widths, default=0)
            if tensors and tensors[0].dtype in _ID_TYPES:  # it picks the token itself
                token.chose = True
            if token.found:
                self._write(token, self._recorder.position, ())

    def operator_picked(self, base: str, source: Any, returned: Any) -> None:
        """One of the `PICKING` operators has run outside of any module."""
        token = self._token
        indices = [t for t in leaves(returned) if t.dtype in _ID_TYPES]
        if not (token and indices and source.is_floating_point()):
            return
        if token.picked:  # a later choice has no part in this token
            return
        token.chose = True
        if base in _RANKING:
            token.trusted &= token.number > 0
        elif token.given is None or indices[0].numel() == len(token.given):
            values = torch_adapter.readable(indices[0])
            token.picked = () if values is None else tuple(values.ravel().tolist())
        if token.found:
            self._write(token, self._recorder.position, token.picked if token.trusted else ())

    def forget(self) -> None:
        self._token = None

    def _continues(self, last: _Token, model: Any, ids: Array, announced: bool) -> bool:
        if last.model != id(model):
            return False
        if not last.chose and (self._sees_operators and not announced):
            return False
        if not last.chose and not 0 <= ids[:, -1].max() < last.vocabulary:
            return False
        if ids.shape[1] == 1:
            restarted = last.prompt is not None and np.array_equal(ids, last.prompt)
            if restarted and last.trusted and last.picked not in ((), tuple(ids[:, 0].tolist())):
                return False
            return last.given is None or len(ids) == len(last.given)
        if last.given is None or ids.shape[1] - last.given.shape[1] not in (0, 1):
            return False
        # A full window slides, and a beam search reorders its rows.
        known = {row.tobytes() for row in last.given[:, 1 - ids.shape[1] :]}
        return all(row.tobytes() in known for row in ids[:, :-1])

    def _write(self, token: _Token, stop: int | None, ids: tuple[int, ...]) -> None:
        marker = Progress(token.id, StepKind.TOKEN, token.number, token.start, stop, ids=ids)
        marker.thread = threading.get_ident()
        self._recorder.mark(marker)


def _ids(given: Mapping[str, Any]) -> Array | None:
    """A copy of the token ids among a model's arguments: the decoder's, or else the first."""
    found = [
        (name, value)
        for name, value in given.items()
        if isinstance(value, torch.Tensor) and value.dtype in _ID_TYPES
        if not any(word in name for word in ("mask", "position", "labels"))
    ]
    found.sort(key=lambda pair: ("decoder" not in pair[0], "input_ids" not in pair[0]))
    values = torch_adapter.readable(found[0][1]) if found else None
    if values is None or not values.size or values.ndim > 2:
        return None
    return np.atleast_2d(values).astype(np.int64)
