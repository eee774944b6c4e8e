"""Saying where a tensor is wrong, and testing explanations against its data."""

import numpy as np

from adump.analysis.compare.elements import Judged
from adump.analysis.compare.tensor_pairs import Case
from adump.analysis.compare.totals import Element
from adump.analysis.diagnose.explainers import EXPLAINERS
from adump.analysis.diagnose.location import describe, describe_messages, locate
from adump.analysis.diagnose.mismatch import Proposal, Scene
from adump.analysis.results import Diagnosis
from adump.model.blocks import Box
from adump.model.operator import Operator

_PROBE_ELEMENTS = 256
# Rounding on top of a mistake pushes the odd element out of any prediction.
_UNEXPLAINED_SHARE = 0.01


def diagnose(op: Operator | None, case: Case, element: Element | None) -> Diagnosis | None:
    """None where the case has no wrong elements to look at."""
    trial = case.trial()
    if trial is None or not (location := locate(trial)).count:
        return None
    worst = element.index if element else location.first_index
    axes = trial.actual.axes or trial.expected.axes
    scene = Scene(op, case, trial, location, worst, axes)
    where, messages = describe(location, axes), describe_messages(location, trial)
    probe = scene.around_worst(_PROBE_ELEMENTS)
    probed = trial.block(probe)
    with np.errstate(all="ignore"):
        for explainer in EXPLAINERS:
            for proposal in explainer(scene):
                promising = (
                    _unexplained(proposal, probe, probed) <= np.count_nonzero(probed.bad) / 4
                )
                if promising and _accounts(scene, proposal):
                    return Diagnosis(where, proposal.kind, proposal.text, messages)
    return Diagnosis(where, messages=messages)


def _unexplained(proposal: Proposal, box: Box, block: Judged) -> int:
    return int(np.count_nonzero(block.bad & ~proposal.fits(box, block).astype(bool)))


def _accounts(scene: Scene, proposal: Proposal) -> bool:
    spare = int(_UNEXPLAINED_SHARE * scene.location.count)
    for box in scene.location.boxes:
        spare -= _unexplained(proposal, box, scene.trial.block(box))
        if spare < 0:
            return False
    return True
