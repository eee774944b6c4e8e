import pytest

from tests.support import chains

SEEDS = range(12)


@pytest.mark.parametrize("fault", chains.FAULTS)
def test_the_planted_fault_is_named_and_explained(tmp_path, fault):
    explained = []
    for seed in SEEDS:
        result, at = chains.judge(tmp_path, seed, fault, with_references=seed % 2)
        assert [op.index for op in result.faults] == [at], seed
        assert {op.verdict for op in result.ops[:at]} <= {"match"}
        explained.append(result.first_fault.diagnosis.kind)
    assert explained == [chains.FAULTS[fault][0]] * len(SEEDS)


def test_rounding_raises_no_alarm(tmp_path):
    differing = 0
    for seed in range(100):
        result, _ = chains.judge(tmp_path, 1000 + seed, None, with_references=seed % 2)
        assert result.passed, seed
        differing += any(op.ratio for op in result.ops)
    assert differing > 70
