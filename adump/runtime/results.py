"""The result of one run of a graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from adump.model.codes import MODEL_EXECUTION_FAILED
from adump.model.errors import AdumpError, return_code


@dataclass(eq=False, repr=False)
class Result(Mapping[str, Any]):
    """Values by the names of their nodes."""

    _values: dict[str, Any]
    messages: Mapping[str, tuple[int, ...]]  # the ids in each streamed input's batch
    order: list[str] = field(default_factory=list)  # the nodes that were started
    failed: dict[str, BaseException] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        fate = "was skipped" if name in self.skipped else "is none of the graph's outputs"
        raise KeyError(f"{name} {'failed' if name in self.failed else fate}")

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        counts = f"{len(self.order):,} nodes ran, {len(self.failed):,} of them failed"
        return f"<Result: {counts}, {len(self.skipped):,} skipped>"


class NodeError(AdumpError):
    """A node failed. `result` has all that the run did compute, and every failure."""

    def __init__(self, result: Result) -> None:
        name, error = next(iter(result.failed.items()))
        ours = isinstance(error, AdumpError)
        parts = [f"node {name!r} failed: {'' if ours else f'{type(error).__name__}: '}{error}"]
        if len(result.failed) > 1:
            parts.append(f"{len(result.failed) - 1:,} more failed")
        if result.skipped:
            parts.append(f"{len(result.skipped):,} did not run")
        super().__init__("; ".join(parts), return_code(error) or MODEL_EXECUTION_FAILED)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeError, (self.result,)
