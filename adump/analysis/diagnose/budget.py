"""The time and memory that the search for one fault's cause may take."""

import time

# Processor time, so that a busy machine finds what an idle one does. Small operators need 1 to 5 s.
SECONDS = 20.0
# Some references run in another process, whose time shows only on the clock.
CLOCK_SECONDS = 120.0
# Elements of inputs and output together. Up to WHOLE a call is searched as it is, and beyond that
# on a WINDOW. A cause is then confirmed in pieces of CONFIRMED. MOST is 256 MiB in float64.
WHOLE_ELEMENTS, WINDOW_ELEMENTS = 1 << 18, 1 << 17
CONFIRMED_ELEMENTS, MOST_ELEMENTS = 1 << 23, 1 << 25


class OutOfTime(Exception):
    """The search must stop, and report what it has."""


class Budget:
    """`note` says which limit cut the search short, if any did."""

    def __init__(self) -> None:
        self.note = ""
        self.restart()

    def restart(self) -> None:
        self._ends = time.thread_time() + SECONDS, time.monotonic() + CLOCK_SECONDS

    def check(self) -> None:
        if time.thread_time() >= self._ends[0] or time.monotonic() >= self._ends[1]:
            raise OutOfTime
