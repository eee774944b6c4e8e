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
