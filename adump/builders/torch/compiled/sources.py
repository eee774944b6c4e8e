"""The graph that Dynamo took from the program, before any pass or decomposition of Inductor's.

Inductor's cache does not keep it, and two such graphs may share one compiled graph. So it stays
with the function that Inductor returns, and is traced to ATen operators when a capture sees a call.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from adump.builders.harmless import pass_on_interrupt
from adump.builders.torch import internals
from adump.builders.torch.compiled import graph

_MOST_KEPT = 16  # traces of one graph, each for other sizes

# Of the open captures. Each is called as `follower(source, function, *arguments)`.
FOLLOWERS: list[Callable[..., Any]] = []


class Traced(NamedTuple):
    graph: graph.Graph
    modules: dict[str, tuple[str, str]]
    constants: dict[str, torch.Tensor]
    inputs: dict[str, int]  # the position of each among the call's arguments


class Source:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._module = internals.copied(module)
        self.held = _lifted(self._module)  # these follow the arguments of a call
        inputs = [node for node in self._module.graph.nodes if node.op == "placeholder"]
        # Dynamo passes a float that may change as a tensor, of which the graph takes the `item`.
        self._is_number = [{user.target for user in node.users} == {"item"} for node in inputs]
        self._traces: dict[Hashable, Traced] = {}

    def traced(self, arguments: Sequence[Any]) -> Traced:
        """For these sizes and numbers. If tracing fails, the graph is empty and says why."""
        try:
            with internals.undispatched():
                pairs = zip(arguments, self._is_number, strict=True)
                given = [
                    np.array(value.item()) if is_number else value for value, is_number in pairs
                ]
            key = tuple(map(_signature, given))
            if key not in self._traces:
                if len(self._traces) >= _MOST_KEPT:
                    self._traces.clear()
                self._traces[key] = self._trace(given)
            return self._traces[key]
        except Exception as error:  # the program must go on
            pass_on_interrupt(error)
            why = str(error).partition("\n")[0][: graph.LONGEST_LINE]
            return Traced(graph.Graph([], {}, missing=f"it cannot be traced ({why})"), {}, {}, {})

    def _trace(self, given: Sequence[Any]) -> Traced:
        places = [at for at, value in enumerate(given) if isinstance(value, torch.Tensor)]
        module = internals.in_aten(self._module, given)
        parsed = graph.parse(module.code, module.print_readable(print_output=False))
        names = [node.name for node in parsed.nodes if node.target == graph.INPUT]
        constants = {
            name: value
            for name in (node.args[0] for node in parsed.nodes if node.target == graph.CONSTANT)
            if type(value := getattr(module, name, None)) is torch.Tensor
        }
        inputs = dict(zip(names, places, strict=True))
        return Traced(parsed, internals.modules_of(module), constants, inputs)


def _lifted(module: torch.fx.GraphModule) -> list[torch.Tensor]:
    """Make last inputs of the tensors that a graph holds, such as an optimizer's state."""
    held, inputs = list[torch.Tensor](), dict[Any, torch.fx.Node]()
    first = next(node for node in module.graph.nodes if node.op != "placeholder")
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(value := attrgetter(node.target)(module), torch.Tensor):
            if node.target not in inputs:
                held.append(value)
                with module.graph.inserting_before(first):
                    inputs[node.target] = module.graph.placeholder(f"held_{len(held)}")
            node.replace_all_uses_with(inputs[node.target])
    return held


def _signature(value: Any) -> Hashable:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return value.shape, value.stride(), value.dtype, value.device
    if type(value) not in (int, float, bool, np.ndarray):
        raise TypeError(f"it takes a {type(value).__name__}")
    return repr(value.item() if type(value) is np.ndarray else value)


def compiling(lower: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compile as `lower` does. The function that results tells the open captures of its calls."""
    try:
        source = Source(module) if isinstance(module, torch.fx.GraphModule) else None
    except Exception as error:  # a diff then says that the dump lacks it
        pass_on_interrupt(error)
        source = None
    function = lower(module, *args, **kwargs)
    if not (source and type(function) is FunctionType) or hasattr(function, "adump_source"):
        return function

    @functools.wraps(function)
    def followed(*arguments: Any) -> Any:
        call: Callable[..., Any] = function
        for follower in FOLLOWERS:
            call = functools.partial(follower, source, call)
        return call(*arguments)

    vars(followed)["adump_source"] = source
    return internals.never_compiled(followed)
