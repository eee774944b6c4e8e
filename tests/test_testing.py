import numpy as np
import pytest

import adump
from adump.testing import assert_matches
from tests.support.dumps import info, normal, write


def test_arrays_and_dumps_fail_with_their_diagnosis():
    x = normal(0, 4, 6, dtype="c8")
    assert_matches(x * np.float32(1 + 1e-7), x)
    with pytest.raises(AssertionError, match="looks like conjugated"):
        assert_matches(x.conj(), x)
    with pytest.raises(AssertionError, match="shape mismatch"):
        assert_matches(x[:2], x)
    path = write("a.h5", info("a", [x], [-x], "Copy"))
    assert_matches(path, references={"Copy": np.negative})
    with pytest.raises(AssertionError, match="looks like negated"):
        assert_matches(path, references={"Copy": lambda x: x})
    with pytest.raises(AssertionError, match="nothing was compared"):
        assert_matches(path)
    with pytest.raises(adump.AdumpError, match="second array"):
        assert_matches(x)


def test_the_fixture_keeps_the_dumps_of_failed_tests(pytester):
    pytester.makepyfile(
        test_kernel="""
        import numpy as np, pytest, adump

        @pytest.mark.adump(mode="statistics")
        @pytest.mark.parametrize("name, value", [("good", 1), ("../bad", 2)])
        def test_it(adump_capture, name, value):
            assert adump.record("Abs")(np.abs)(np.array([value])) == 1
        """
    )
    for _ in range(2):
        result = pytester.runpytest_subprocess()
        result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["the dump is kept: adump diff *bad-2.2.h5"])
    kept = list((pytester.path / "adump-failures").iterdir())
    assert [adump.open(path).ops[0].inputs[0].statistics().max for path in kept] == [2, 2]


def test_tuples_are_compared_part_by_part():
    values, indices = np.ones(4, "f4"), np.arange(3)
    assert_matches((values, indices), [values, indices])
    with pytest.raises(AssertionError, match=r"actual\[1\]"):
        assert_matches((values, indices), (values, indices + 1))
    with pytest.raises(AssertionError, match="missing"):
        assert_matches((values,), (values, indices))
    with pytest.raises(adump.AdumpError, match="neither side"):
        assert_matches((), ())


def test_a_declared_precision_widens_the_tolerance():
    exact = np.linspace(1, 2, 50, dtype="f4")
    assert_matches(exact.astype("f2").astype("f4"), exact, precision="tf32")
    with pytest.raises(AssertionError):
        assert_matches(exact.astype("f2").astype("f4"), exact)


def test_an_open_capture_is_judged_so_far_and_records_no_reference():
    twice = adump.record("Twice")(lambda x, factor: x * factor)
    references = {"Twice": lambda x: twice(x, 2)}
    with adump.capture("run.h5") as recorder:
        twice(np.ones(3), 2)
        assert_matches(recorder, references=references)
        twice(np.ones(3), 3)
        with pytest.raises(AssertionError, match="FAULT  op 1"):
            assert_matches("run.h5", references=references)
    with adump.open("run.h5") as dump:
        assert len(dump.ops) == 2


JUDGED = """
import numpy as np, pytest, adump

def doubled(x):
    return 2 * x

@pytest.mark.adump(judge={"references": {"Twice": doubled}})
@pytest.mark.parametrize("factor", [2, 3])
def test_it(adump_capture, factor):
    adump.record("Twice")(lambda x: x * factor)(np.ones(3))
    adump.record("Minus")(np.negative)(np.ones(3))

adump.reference("Minus")(lambda x: -x)
"""


def test_the_fixture_can_judge_its_dump(pytester):
    pytester.makepyfile(test_judged=JUDGED)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*FAULT*",
            "*diff * --reference Twice=test_judged.py:doubled --reference test_judged.py",
        ]
    )
