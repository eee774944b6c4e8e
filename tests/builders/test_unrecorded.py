import threading
from pathlib import Path

import numpy as np
import pytest

import adump
from tests.support.dumps import put, python


def capture_missing(path, *texts, **options):
    with adump.capture(path, **options) as recorder:
        put(recorder, "op", [np.ones(2)], [np.ones(2)])
        for text in texts:
            recorder.unrecorded(text)


def test_every_view_of_a_diff_shows_it_and_strict_fails(cli):
    capture_missing("a.h5", "kernels <b>launched</b> from C")
    capture_missing("whole.h5")
    assert cli("diff", "whole.h5", "whole.h5", "--strict").code == 0
    for dumps in (("a.h5", "whole.h5"), ("whole.h5", "a.h5")):
        plain, strict = cli("diff", *dumps), cli("diff", *dumps, "--strict")
        assert (plain.code, strict.code) == (0, 1)
        assert "unrecorded kernels <b>launched</b> from C (in a.h5)" in plain.out
        assert strict.out.startswith("UNPROVED")
    found = cli("diff", "a.h5", "a.h5", "--json", "--html", "a.html").json
    assert found["unrecorded"] == ["kernels <b>launched</b> from C (in a.h5)"]
    assert "kernels &lt;b&gt;launched" in Path("a.html").read_text()
    assert "not recorded: kernels" in cli("diff", "a.h5", "a.h5", "--csv").err


def test_the_list_is_short_and_takes_any_thread():
    with adump.capture("a.h5") as recorder:
        put(recorder)
        for texts in (["same"] * 4, [f"{n} {'x' * 1000}" for n in range(50)]):
            threads = [threading.Thread(target=recorder.unrecorded, args=[t]) for t in texts]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
    first, *rest, last = adump.open("a.h5").metadata["unrecorded"]
    assert (first, len(set(rest)), last) == ("same", 31, "and more besides")
    assert {len(text) for text in rest} == {300}


def test_it_survives_a_crash():
    python("import os, adump; adump.capture('a.h5').unrecorded('this'); os._exit(0)")
    assert adump.diff("a.h5").unrecorded == ["this"]


@pytest.mark.parametrize("malformed", [7, "text", [1], {"a": "b"}, None])
def test_a_malformed_list_is_no_strict_pass(malformed):
    with adump.capture("a.h5") as recorder:
        put(recorder, "op", [np.ones(2)], [np.ones(2)])
        recorder.annotate({"unrecorded": malformed})
    assert adump.diff("a.h5", "a.h5", strict=True).exit_code == 1
