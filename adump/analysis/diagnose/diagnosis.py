"""Saying where a tensor is wrong, and testing explanations against its data."""

import numpy as np

from adump.analysis.compare.elements import CheckedBlock
from adump.analysis.compare.results import Diagnosis
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.compare.totals import Element
from adump.analysis.diagnose.explainers import EXPLAINERS
from adump.analysis.diagnose.location import describe, describe_messages, locate
from adump.analysis.diagnose.mismatch import Mismatch, Proposal
from adump.model.blocks import Box
from adump.model.operator import Operator

_PROBE_ELEMENTS = 256
# Rounding on top of a mistake pushes the odd element out of any prediction.
_UNEXPLAINED_SHARE = 0.01


def diagnose(op: Operator | None, pair: TensorPair, element: Element | None) -> Diagnosis | None:
    """None where the case has no wrong elements to look at."""
    check = pair.check()
    if check is None or not (location := locate(check)).count:
        return None
    worst = element.index if element else location.first_index
    axes = check.actual.axes or check.expected.axes
    mismatch = Mismatch(op, pair, check, location, worst, axes)
    where, messages = describe(location, axes), describe_messages(location, check)
    probe = mismatch.around_worst(_PROBE_ELEMENTS)
    probed = check.block(probe)
    with np.errstate(all="ignore"):
        for explainer in EXPLAINERS:
            for proposal in explainer(mismatch):
                promising = (
                    _unexplained(proposal, probe, probed) <= np.count_nonzero(probed.bad) / 4
                )
                if promising and _accounts(mismatch, proposal):
                    return Diagnosis(where, proposal.kind, proposal.text, messages)
    return Diagnosis(where, messages=messages)


def _unexplained(proposal: Proposal, box: Box, block: CheckedBlock) -> int:
    return int(np.count_nonzero(block.bad & ~proposal.fits(box, block).astype(bool)))


def _accounts(mismatch: Mismatch, proposal: Proposal) -> bool:
    spare = int(_UNEXPLAINED_SHARE * mismatch.location.count)
    for box in mismatch.location.boxes:
        spare -= _unexplained(proposal, box, mismatch.check.block(box))
        if spare < 0:
            return False
    return True
