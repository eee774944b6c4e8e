"""Training steps and generated tokens, found without `adump.step()`."""

import pytest
import torch
from torch import nn

import adump
from tests.support.torch_models import Generator, captured

PROMPT = torch.tensor([[1, 2, 3], [4, 5, 6]])


def train(steps=3, batches=1, by_hand=False, scaled=False):
    """Each step's loss and gradient norm."""
    torch.manual_seed(0)
    model, figures = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=scaled)
    for _ in range(steps):
        total = 0.0
        for _ in range(batches):
            loss = model(torch.randn(8, 4)).square().mean() / batches
            scaler.scale(loss).backward()
            total += loss.item()
        scaler.unscale_(optimizer)
        figures.append((total, nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        if by_hand:
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
        else:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    return figures


@pytest.mark.parametrize("setting", [True, "modules"])
@pytest.mark.parametrize("loop", [{}, {"batches": 2}, {"by_hand": True}, {"scaled": True}])
def test_steps_have_the_programs_loss_and_gradient_norm(setting, loop):
    with captured(lambda: train(**loop), torch=setting) as dump:
        assert [(step.kind, step.number) for step in dump.steps] == [
            ("train_step", number) for number in range(3)
        ]
        for step, figures in zip(dump.steps, train(**loop), strict=True):
            assert (step.loss, step.grad_norm) == pytest.approx(figures, rel=1e-5)
        calls = [op.train_step for op in dump.ops if op.name in ("1/tanh", "1")]
        assert calls == sorted([0, 1, 2] * loop.get("batches", 1))
        assert {op.step for op in dump.ops} == {0}


@pytest.mark.parametrize("mode", ["full", "flight"])
def test_capture_can_keep_one_training_step(mode):
    with captured(train) as dump:
        expected = [(op.name, 1) for op in dump.ops if op.train_step == 1]
    last = {"last": 1000} if mode == "flight" else {}
    with adump.capture("one.h5", torch=True, train_steps=1, **last) as recorder:
        train()
        recorder.flush()
    with adump.open("one.h5") as dump:
        assert [(op.name, op.train_step) for op in dump.ops] == expected


def test_ls_shows_and_filters_steps(cli):
    captured(train).close()
    loss, norm = train()[1]
    shown = cli("ls", "run.h5", "--train-step", "1")
    (row,) = (line.split() for line in shown.out.splitlines() if f"{loss:.6g}" in line)
    assert row[0] == "1"
    assert float(row[-1]) == pytest.approx(norm, rel=1e-5)
    listed = cli("ls", "run.h5", "--train-step", "1", "--json").json
    step = listed["steps"][1]
    assert [op["index"] - step["first_op"] for op in listed["ops"]] == [*range(step["operators"])]


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("method", ["generate", "loop"])
def test_tokens_have_the_ids_that_were_generated(method, cached, cli):
    model, made = Generator(), []
    with captured(lambda: made.append(getattr(model, method)(PROMPT, 4, cached))) as dump:
        assert [(step.kind, step.number, list(step.ids)) for step in dump.steps] == [
            ("token", number, ids) for number, ids in enumerate(made[0][:, 3:].T.tolist())
        ]
        assert [op.token for op in dump.ops if op.name == "embed/embedding"] == [0, 1, 2, 3]
    assert len(cli("ls", "run.h5", "--token", "1-2", "--name", "argmax", "--json").json["ops"]) == 2


@pytest.mark.parametrize("setting", [True, "modules"])
def test_capture_can_keep_one_token_of_each_generation(setting):
    model = Generator()

    def run():
        model.generate(PROMPT, 3)
        model.generate(PROMPT + 1, 3)

    with captured(run, torch=setting, tokens=2) as dump:
        assert [op.token for op in dump.ops if op.module == "embed"] == [2, 2]


@pytest.mark.parametrize("setting", [True, "modules"])
def test_batches_of_inference_are_neither_steps_nor_tokens(setting):
    model = Generator()
    with captured(lambda: [model(PROMPT * n).argmax(-1) for n in range(3)], torch=setting) as dump:
        assert not dump.steps
