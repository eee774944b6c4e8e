import shutil
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import adump
from adump.storage import files
from tests.support.dumps import normal, put


def test_warnings_as_errors_are_shown_and_not_raised():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        with adump.capture("a.h5", max_bytes=50_000) as recorder:
            put(recorder, "op", [normal(0, 100_000)])
        recorder.report_exception(0, 1, 2)
        adump.capture("b.h5").close()
    words = ["is spent", "is closed", "recorded nothing"]
    assert [word in str(w.message) for word, w in zip(words, shown, strict=True)] == [True] * 3


def test_only_one_of_two_simultaneous_captures_is_admitted(monkeypatch):
    def slowly(file):  # both have looked before either replaces the file
        found = has_writer(file)
        time.sleep(delays.pop())
        return found

    def attempt():
        try:
            outcomes.append(adump.capture("a.h5", overwrite=True))
        except adump.AdumpError as error:
            outcomes.append(str(error))

    Path("a.h5").write_text("old")
    has_writer, delays, outcomes = files.InputFile.has_writer, [0.2, 0.05], []
    monkeypatch.setattr(files.InputFile, "has_writer", slowly)
    threads = [threading.Thread(target=attempt) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    recorder, refusal = outcomes
    put(recorder)
    recorder.close()
    assert "another capture is writing a.h5" in refusal
    assert len(adump.open("a.h5").ops) == 1


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda path: path.unlink(), "was deleted"),
        (lambda path: shutil.rmtree(path.parent), "was deleted"),
        (lambda path: (path.unlink(), path.write_text("another")), "was deleted"),
        (lambda path: path.rename("b.h5"), "was moved"),
    ],
)
def test_a_dump_that_is_taken_away_is_reported(change, said):
    recorder = adump.capture("run/a.h5")
    change(recorder.path)
    put(recorder, "op", [np.ones(2)])
    with pytest.warns(adump.AdumpWarning, match=f"run/a.h5 {said}"):
        recorder.close()
