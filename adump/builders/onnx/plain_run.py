"""The node-by-node run, kept until the optimised run has been held against it."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from onnx import NodeProto

from adump.builders.launch import Launch
from adump.builders.onnx.model import needs
from adump.builders.onnx.walk import Key, Step, Values
from adump.model.records import TensorType


@dataclass(frozen=True, eq=False)
class Recorded:
    node: NodeProto
    name: str  # of its operator
    index: int | None  # in the dump, unless a filter left it out
    order: int
    workspaces: int
    gives_sizes: bool  # it works on shapes, so it need not be evaluated again


class PlainRun:
    """The values wait in `file`, an unnamed one, since all of a model's may not fit in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self.makers: dict[Key, Recorded] = {}
        self._file = file
        self._places: dict[Key, int] = {}
        self.error: OSError | None = None  # why some values are missing

    def add(self, step: Step, launch: Launch, made: Values, unrolled: Values) -> None:
        workspaces = sum(info.type is TensorType.WORKSPACE for info in launch.tensors)
        before = (self.makers.get((step.scope, name)) for name in step.values)
        sizes = step.node.op_type in ("Shape", "Size") or (
            any(maker and maker.gives_sizes for maker in before)
            and all(getattr(value, "dtype", None) == np.int64 for value in made.values())
        )
        maker = Recorded(step.node, launch.info.name, launch.index, launch.order, workspaces, sizes)
        try:
            for name, value in made.items() if self.error is None else ():
                self._places[step.scope, name] = self._file.seek(0, os.SEEK_END)
                pickle.dump((value, unrolled.get(name, value)), self._file, protocol=5)
                self.makers[step.scope, name] = maker
        except OSError as error:
            self.error = error

    def value(self, key: Key, unrolled: bool = False) -> Any:
        """With `unrolled`, as the nodes in its node's subgraphs gave it, if there are any."""
        self._file.seek(self._places[key])
        return pickle.load(self._file)[unrolled]

    def before(self, key: Key, is_start: Callable[[Key], bool]) -> list[Recorded]:
        """In order, the other nodes that `key` depends on, back to the values that start it."""
        scope, last = key[0], self.makers[key]
        found, todo = {last}, [last]
        while todo:
            for read in ((scope, name) for name in needs(todo.pop().node)):
                maker = None if is_start(read) else self.makers.get(read)
                if maker and maker not in found and not maker.gives_sizes:
                    found.add(maker)
                    todo.append(maker)
        return sorted(found - {last}, key=lambda maker: maker.order)
