"""The module and the source line of an operator. A backward operator gets its forward one's."""

import threading
from collections import OrderedDict

import torch

from adump.builders.torch.frames import user_line
from adump.builders.torch.graph import next_node_number
from adump.model.records import CallSite

_REMEMBERED_NODES = 1 << 18


class CallSites:
    """For one thread of the program, since each numbers its autograd nodes from 0."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[int, tuple[str, CallSite | None]] = OrderedDict()
        self._latest = threading.local()  # autograd's own threads work for that one

    def now(self, module: str) -> tuple[str, CallSite | None, bool]:
        """Given the module that is running, if any. The flag says that this is a backward pass."""
        node = torch._C._current_autograd_node()
        origin = None
        if node is not None and not module:  # inside a module, a checkpoint is recomputing
            origin = self._nodes.get(node._sequence_nr())
        origin = origin or (module, user_line())
        # Autograd has numbered this operator's node already, if it has one.
        number = next_node_number() - 1
        if number != getattr(self._latest, "number", None):
            self._latest.number = number
            if node is None or number not in self._nodes:
                self._nodes[number] = origin
            if len(self._nodes) > _REMEMBERED_NODES:
                self._nodes.popitem(last=False)
        return *origin, node is not None
