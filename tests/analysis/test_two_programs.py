"""Two runs of one model whose operators, precisions or frameworks differ."""

from pathlib import Path

import pytest
import torch
from torch import nn

import adump
from tests.support.decoder import IDS, Decoder

pytestmark = pytest.mark.usefixtures("verdicts_only")


def record(path, run):
    with adump.capture(path, torch=True, overwrite=True):
        return run()


def compare(actual, expected, **options):
    record("a.h5", actual), record("e.h5", expected)
    return adump.diff("a.h5", "e.h5", **options)


def against_eager(port, **options):
    golden = Decoder()
    with torch.no_grad():
        return compare(lambda: port(IDS), lambda: golden(IDS), **options)


def blamed(result):
    return [fault.module.removeprefix("Decoder.") for fault in result.faults]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_correct_port_passes_and_says_how_far_off_it_is(cli, dtype):
    port = Decoder(fused=True).to(dtype)
    result = against_eager(port, strict=True)
    assert result.passed
    got, due = port(IDS).double(), Decoder()(IDS).double()
    (output,) = result.outputs
    error = ((got - due).norm() / due.norm()).item()
    assert output.comparison.relative_l2_error == pytest.approx(error, rel=1e-3)
    assert cli("diff", "a.h5", "e.h5").out.startswith("PASS  the results agree")


def test_the_users_tolerance_holds_for_the_results(cli):
    result = against_eager(Decoder(fused=True).bfloat16(), rtol=1e-4, atol=1e-4)
    assert (result.exit_code, result.faults) == (1, [])
    assert not cli("diff", "a.h5", "e.h5", "--rtol", 1e-4, "--json").json["outputs"][0]["close"]


@pytest.mark.parametrize(
    ("module", "attribute", "value", "blame", "words"),
    [
        ("layers.1", "act", nn.GELU(), "layers.1.act", "does gelu"),
        ("layers.1.norm", "eps", 1e-5, "layers.1.norm", "1e-05"),
        ("layers.0.attention", "scale", 0.2525, "layers.0.attention", "scale=0.2525"),
        ("layers.0.attention", "causal", False, "layers.0.attention", "masked_fill"),
        (
            "layers.0",
            "act",
            nn.Identity(),
            "layers.0.act",
            "nothing where the expected one does silu",
        ),
    ],
)
def test_a_bug_under_bfloat16_noise(module, attribute, value, blame, words):
    port = Decoder(fused=True).bfloat16()
    setattr(port.get_submodule(module), attribute, value)
    result = against_eager(port)
    assert blamed(result) == [blame]
    assert words in result.first_fault.reason


def test_two_bugs_are_both_found_and_reported(cli):
    port = Decoder(fused=True).bfloat16()
    port.layers[0].act, port.layers[1].norm.eps = nn.Identity(), 1e-5
    assert blamed(against_eager(port)) == ["layers.0.act", "layers.1.norm"]
    outcome = cli("diff", "a.h5", "e.h5", "--html", "report.html")
    assert outcome.out.startswith("FAULT  the results differ")
    assert "other logic" in Path("report.html").read_text()
