"""Interrupted captures: by real signals at random times, and by injection at each bytecode.

With arguments, such as `KeyboardInterrupt close`, it injects those actions instead of signalling.
"""

import contextlib
import gc
import random
import signal
import sys
import traceback

import adump
from benchmarks.harness import figure, scratch
from tests.support import interrupts
from tests.support.interrupts import FILLS_A_SEGMENT, OWN_DATASET, SEVERAL_CHUNKS, SMALL, launch

CAPTURES = 2000
ACTIONS = {
    "KeyboardInterrupt": KeyboardInterrupt,
    "TimeoutError": TimeoutError,
    "record": "record",
    "close": "close",
}
SIZES = [SMALL, SMALL, 300, 300, FILLS_A_SEGMENT, FILLS_A_SEGMENT, OWN_DATASET]
DROPPED = []  # interrupts that came in a weak reference's callback, where Python ignores them


def signalled(seed, action):
    """One capture that a timer interrupts. Return whether that was inside adump; raise if wrong."""
    rng, whole, inside, caught = random.Random(seed), [], [], []

    def handler(number, frame):
        files = (at.f_code.co_filename for at, _ in traceback.walk_stack(frame))
        inside.append(any(file.startswith(interrupts.PACKAGE) for file in files))
        if action == "close":
            recorder.close()
        elif action == "record":
            launch(recorder, 10_000, FILLS_A_SEGMENT)
            whole.append(10_000)
        else:
            raise action

    gc.collect()  # the last check's garbage
    dropped = len(DROPPED)
    sizes = SIZES + [SEVERAL_CHUNKS] * (seed % 10 == 0)
    signal.signal(signal.SIGALRM, handler)
    with adump.capture("a.h5", overwrite=True) as recorder:
        launch(recorder, 20_000, SMALL)
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 3e-3))
            number = 0
            while not inside:
                launch(recorder, number, rng.choice(sizes))
                whole += [] if inside and action == "close" else [number]
                number += 1
        except (KeyboardInterrupt, TimeoutError) as error:
            caught.append(type(error))
        for number, size in enumerate(SIZES, 30_000):
            launch(recorder, number, size)
            whole += [] if action == "close" else [number]
    interrupts.check("a.h5", whole, nested=[10_000])
    assert caught + DROPPED[dropped:] == [action] * isinstance(action, type)
    return inside[0]


def count(trials):
    """How many of the calls returned true, and how many raised."""
    hits = wrong = 0
    for function, *arguments in trials:
        try:
            hits += function(*arguments)
        except (Exception, KeyboardInterrupt):
            wrong += 1
            print(arguments, traceback.format_exc(), file=sys.stderr)
    return hits, wrong


def signals():
    sys.unraisablehook = lambda unraisable: DROPPED.append(unraisable.exc_type)
    signalled(0, "record")
    gc.freeze()
    actions = list(ACTIONS.values())
    inside, wrong = count((signalled, seed, actions[seed % 4]) for seed in range(CAPTURES))
    figure(f"{CAPTURES:,} interrupted captures: the signal came inside adump", inside)
    figure(f"{CAPTURES:,} interrupted captures: wrong, stopped or raising", wrong, at_most=0)
    figure(f"{CAPTURES // 2:,} raised exceptions: ignored by Python in a callback", len(DROPPED))


def injections(name):
    interrupts.trial(None, ACTIONS[name])  # fills the caches
    points = interrupts.trial(None, ACTIONS[name])
    reached, wrong = count((interrupts.trial, point, ACTIONS[name]) for point in points)
    figure(f"{name} at each of {len(points):,} bytecodes: reached", reached)
    figure(f"{name} at each of {len(points):,} bytecodes: wrong", wrong, at_most=0)


if __name__ == "__main__":
    with scratch() as folder, contextlib.chdir(folder):
        for name in sys.argv[1:]:
            injections(name)
        if not sys.argv[1:]:
            signals()
