"""What a framework's hooks may know about the program, beyond the operators that they record."""

from collections.abc import Iterable
from typing import Protocol

from adump.builders.launch import Launch


class Follower(Protocol):
    """Set as `Recorder.follower`, it sees every launch, also those that the filters exclude."""

    def entered(self, launch: Launch) -> None:
        """Before the inputs are saved. It may replace `launch.tensors` and `launch.info`."""

    def left(self, launch: Launch) -> None:
        """Before the outputs are saved."""

    def excluding(self) -> Iterable[str]:
        """Which of the filters `train_steps` and `tokens` exclude what runs now."""
