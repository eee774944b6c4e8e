"""What two programs return, and what they do around the work that is compared."""

import pytest
import torch
from torch import nn

import adump

pytestmark = pytest.mark.usefixtures("verdicts_only")


class Model(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.a, self.b = work, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.work(self, x)


def chain(model, x):
    return model.b(model.a(x).tanh())


def run(path, work=chain, script=lambda model, x: model(x), dtype=torch.float32, mode=True):
    torch.manual_seed(0)
    model, x = Model(work).to(dtype), torch.randn(2, 4, 8).to(dtype)
    with adump.capture(path, torch=mode), torch.no_grad():
        script(model, x)
    return path


@pytest.mark.parametrize(
    ("port", "original"),
    [
        (lambda m, x: [h := m.a(x), m.b(h)][0], lambda m, x: m.b(m.a(x))),
        (lambda m, x: (m.a(x), m.b(x))[::-1], lambda m, x: (m.a(x), m.b(x))),
        (lambda m, x: {"p": m.a(x), "q": m.b(x)}, lambda m, x: {"q": m.a(x), "p": m.b(x)}),
        (lambda m, x: chain(m, x)[:, :-1], chain),
    ],
)
def test_returning_another_tensor_is_the_models_fault(port, original):
    result = adump.diff(run("a.h5", port), run("e.h5", original))
    assert {fault.module for fault in result.faults} == {"Model"}
    assert not any(output.close for output in result.outputs)


def test_a_dict_in_another_order_passes():
    port = run("a.h5", lambda m, x: {"q": m.b(x), "p": m.a(x)})
    assert adump.diff(port, run("e.h5", lambda m, x: {"p": m.a(x), "q": m.b(x)})).passed


def test_work_that_moves_out_of_the_model_passes():
    port = run("a.h5", script=lambda model, x: model(x).softmax(-1))
    assert adump.diff(port, run("e.h5", lambda m, x: chain(m, x).softmax(-1))).passed


def test_the_last_view_counts():
    first = run("a.h5", script=lambda model, x: model(x)[:, 0])
    result = adump.diff(first, run("e.h5", script=lambda model, x: model(x)[:, -1]))
    assert [fault.type for fault in result.faults] == ["aten.select.int"]


def test_a_result_that_one_run_lacks_is_the_headline(cli):
    run("a.h5"), run("e.h5", script=lambda model, x: model(x).exp())
    opening = "DIFFERENT  the results differ: exp output 0 is only in the expected run"
    assert cli("diff", "a.h5", "e.h5").out.startswith(opening)


def test_a_warm_up_on_other_inputs_does_not_matter():
    warm = run("a.h5", script=lambda m, x: [m(torch.zeros(1, 8)), m(x)])
    assert adump.diff(warm, run("e.h5")).passed
    assert adump.diff("e.h5", warm).passed
    assert not adump.diff(run("more.h5", script=lambda m, x: [m(x), m(-x)]), "e.h5").passed


def test_a_number_that_passes_through_python_is_evaluated():
    def scaled(model, x):
        return model.b(x) / model.a(x).abs().max().item()

    assert adump.diff(run("a.h5", scaled, dtype=torch.bfloat16), run("e.h5", scaled)).passed


def test_a_parent_is_not_blamed_for_its_childs_weights():
    def transposed(model, x):
        model.b.weight.copy_(model.b.weight.T.clone())
        model(x)

    port = run("a.h5", script=transposed, mode="modules")
    result = adump.diff(port, run("e.h5", mode="modules"))
    assert (result.faults, [op.name for op in result.ops if op.is_source]) == ([], ["b"])


def train(path, parts=1, scale=1.0, divisor=1.0, momentum=None, frozen=False, clear=False):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(3, momentum=momentum) if momentum else nn.Tanh()
    model, x = nn.Sequential(nn.Linear(4, 3), norm, nn.Linear(3, 2)), torch.randn(8, 4)
    model[0].bias.requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / divisor)
    with adump.capture(path, torch=True):
        for part in x.chunk(parts):
            if clear:
                optimizer.zero_grad()
            loss = model(part).square().mean()
            (loss if scale == 1 else loss * scale).backward()
        optimizer.step()
    return path


@pytest.mark.parametrize(
    ("port", "passes"),
    [
        ({"parts": 2, "scale": 0.5}, True),
        ({"scale": 1024.0, "divisor": 1024.0}, True),
        ({"parts": 2}, False),
        ({"scale": 1024.0, "divisor": 512.0}, False),
    ],
)
def test_a_scaled_loss_passes_if_the_parameters_agree(port, passes):
    assert adump.diff(train("a.h5", **port), train("e.h5")).passed is passes


@pytest.mark.parametrize(
    ("port", "original", "words"),
    [
        ({"parts": 2}, {}, "split their batches"),
        ({}, {"parts": 2}, "split their batches"),
        ({"parts": 2, "clear": True}, {"parts": 2}, "the expected one does add_"),
        ({"parts": 2}, {"parts": 2, "clear": True}, "this run does add_"),
    ],
)
def test_a_wrong_accumulation_is_one_fault_and_no_modules(port, original, words):
    faults = adump.diff(train("a.h5", **port), train("e.h5", **original)).faults
    assert {fault.module for fault in faults} == {""}
    assert len(faults) <= 1 + original.get("clear", False)  # clearing begins another step
    assert faults[0].cause.name.startswith("2.")
    assert words in faults[0].reason


def test_a_boolean_stays_one_though_integers_equal_it():
    def work(model, x):
        ones = torch.ones(2, dtype=torch.long)
        stop = (ones & ~torch.full((2,), True)).max() == 0
        return model.a(x) * stop

    def original(model, x):
        return model.a(x) * (torch.ones(2, dtype=torch.long).max() == 1)

    assert adump.diff(run("a.h5", work), run("e.h5", original)).passed


def test_running_statistics_are_results():
    result = adump.diff(train("a.h5", momentum=0.9), train("e.h5", momentum=0.1))
    assert "momentum is 0.9" in result.first_fault.reason


def test_a_frozen_parameter_is_the_first_to_diverge():
    found = adump.diff(train("a.h5", frozen=True), train("e.h5")).first_divergence
    assert (found.step, found.parameter, found.others) == (0, "0.bias", 0)
