"""`adump precision` on PyTorch models. Real runs in the narrow type give the expected values."""

import copy
import csv
import io
import itertools
import math
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import adump
from tests.support.dumps import info, write
from tests.support.torch_models import captured, language

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
SOURCES = [["wide.h5"], ["half.h5"], ["half.h5", "wide.h5"]]


def dump_of(model, x, path):
    with torch.no_grad():
        captured(lambda: model(x), path).close()
    return path


def chain(**modules):
    return nn.Sequential(OrderedDict(modules)).eval().requires_grad_(False)


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


def kept(frame):
    return set(frame["module"][frame["keep"]])


def notes(frame):
    return " ".join(frame.attrs["notes"])


@pytest.fixture
def x():
    return torch.randn(32, 16, generator=torch.manual_seed(0))


class Norm(nn.Module):
    def __init__(self, in_float32=True):
        super().__init__()
        self.in_float32, self.weight = in_float32, nn.Parameter(torch.ones(16))

    def forward(self, x):
        x = x.float() if self.in_float32 else x
        return self.weight * (x * x.pow(2).mean(-1, True).rsqrt()).to(self.weight.dtype)


class Loud(nn.Module):
    """Like T5, it grows beyond float16 in one layer, and may clamp the infinities."""

    def __init__(self, clamps):
        super().__init__()
        self.clamps, self.norm = clamps, Norm()
        self.up, self.wo, self.head = (nn.Linear(16, 16, bias=False) for _ in range(3))
        self.up.weight.data *= 100
        self.wo.weight.data *= 2000

    def forward(self, x):
        x = x + self.wo(self.up(x).to(self.wo.weight.dtype))
        if self.clamps and x.dtype == torch.float16:
            x = x.clamp(-64504, 64504)
        return self.head(self.norm(x))


@pytest.mark.parametrize("clamps", [False, True])
@pytest.mark.parametrize("dumps", SOURCES)
def test_an_overflow_is_named_and_the_advice_mends_it(x, clamps, dumps):
    model = Loud(clamps).requires_grad_(False)
    half, exact = copy.deepcopy(model).half(), model(x)
    dump_of(model, x, "wide.h5"), dump_of(half, x.half(), "half.h5")
    assert not error(half(x.half()), exact) < 0.1
    frame = adump.precision(*dumps)
    first = frame.iloc[0]
    assert (first.module, first.overflows, first.only_inside) == ("wo", True, False)
    assert first.headroom == pytest.approx(65504 / model.wo(model.up(x)).abs().max().item(), 1e-2)
    assert frame.attrs["error"] > 0.1
    assert kept(frame) == {"wo"}
    half.wo.float()
    assert error(half(x.half()), exact) == pytest.approx(frame.attrs["error_if_kept"], 0.6)


@pytest.mark.parametrize("dumps", SOURCES)
def test_an_overflow_that_only_gives_zeros_is_found(x, dumps):
    model = chain(first=nn.Linear(16, 16), norm=Norm(in_float32=False), last=nn.Linear(16, 4))
    dump_of(model, 500 * x, "wide.h5"), dump_of(model.half(), (500 * x).half(), "half.h5")
    frame = adump.precision(*dumps)
    assert ("casts to float32" in notes(frame)) == (dumps == ["wide.h5"])
    assert kept(frame) == set(frame["module"][frame["only_inside"]]) == {"norm"}


def test_underflow_and_subnormals_are_counted():
    values = torch.tensor([0, 1e-9, -2e-8, 4e-8, 1e-5, 1e-3, -8.0, 1, 2])
    (row,) = adump.precision(dump_of(chain(act=nn.LeakyReLU(1)), values, "run.h5")).itertuples()
    half = values.numpy().astype("f2")[1:]
    assert row.underflow == np.mean(half == 0) == 2 / 8
    assert row.subnormal == np.mean((half != 0) & (abs(half) < np.finfo("f2").tiny))
    assert row.headroom == 65504 / 8


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo().min])
def test_a_mask_is_no_overflow(x, fill):
    mask = torch.full((32, 32), fill).triu(1)
    frame = adump.precision(dump_of(lambda x: (x @ x.T / 16 + mask).softmax(-1) @ x, x, "run.h5"))
    assert not frame["overflows"].any()
    assert frame.attrs["keep"] == []
    assert 1e-4 < frame.attrs["error"] < 2e-3


def coarse(model, names):
    """A copy with the weights of some layers on a grid of 255 steps."""
    model = copy.deepcopy(model)
    for name in names:
        weight = model.get_submodule(name).weight
        step = weight.abs().max() / 127
        weight.copy_((weight / step).round() * step)
    return model


@pytest.fixture
def layers():
    """One outlier in each weight sets how coarse its grid is."""
    torch.manual_seed(1)
    model = chain(**{name: nn.Linear(16, 16) for name in "abcdef"})
    for layer, outlier in zip(model, (0.3, 2, 0.5, 0.3, 1.5, 0.4), strict=True):
        layer.weight += torch.eye(16)
        layer.weight[0, 1] = 4 * outlier
    return model


def test_added_errors_and_effects_are_those_of_real_runs(x, layers):
    dumps = dump_of(coarse(layers, "abcdef"), x, "a.h5"), dump_of(layers, x, "e.h5")
    frame = adump.precision(*dumps).set_index("module")
    assert frame["effect"].is_monotonic_decreasing
    for at, name in enumerate("abcdef"):
        alone, before = coarse(layers, name), coarse(layers, "abcdef")[:at](x)
        added = error(alone[at](before), layers[at](before))
        assert frame.loc[name, "added_error"] == pytest.approx(added, 1e-3)
        assert frame.loc[name, "effect"] == pytest.approx(error(alone(x), layers(x)), 0.1)


@pytest.mark.parametrize("trials", [None, 3])
def test_no_smaller_set_would_do(x, layers, trials):
    dumps = dump_of(coarse(layers, "abcdef"), x, "a.h5"), dump_of(layers, x, "e.h5")
    errors = {
        frozenset(wide): error(coarse(layers, set("abcdef") - set(wide))(x), layers(x))
        for count in range(7)
        for wide in itertools.combinations("abcdef", count)
    }
    limit = 0.6 * errors[frozenset()]
    frame = adump.precision(*dumps, max_error=limit, trials=trials)
    assert frame["effect_measured"].all() == (trials is None)
    assert errors[frozenset(kept(frame))] == pytest.approx(frame.attrs["error_if_kept"], 0.05)
    assert len(kept(frame)) == min(len(wide) for wide, left in errors.items() if left <= limit)


def test_a_simulated_type_errs_as_the_real_one_does(cli):
    model, ids, _ = language()
    wide, exact = dump_of(model.eval(), ids, "wide.h5"), model(ids).detach()
    real = error(model.bfloat16()(ids).detach(), exact)
    assert adump.precision(wide, narrow="bfloat16", trials=2).attrs["error"] == pytest.approx(
        real, 0.2
    )
    narrow = dump_of(model, ids, "narrow.h5")
    assert adump.precision(narrow, wide, trials=2).attrs["error"] == pytest.approx(real)
    assert cli("precision", narrow, wide, "--trials", 2).out.startswith("ENOUGH")
    alone = cli("precision", narrow, "--trials", 2).out
    assert "ENOUGH" not in alone
    assert "weights and inputs were rounded" in alone


def test_adam_cannot_keep_its_squares_in_float16(x):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters())
    dump = captured(lambda: ((model(x).square().mean() / 100).backward(), optimizer.step()))
    frame = adump.precision(dump, trials=4)
    assert frame.attrs["error"] == math.inf
    assert frame.iloc[0].underflow > 0.05
    assert frame.iloc[0].keep
    assert not kept(frame) & {"0", "1", "2"}


def test_a_fault_is_not_passed_off_as_rounding(x, layers):
    expected = dump_of(layers, x, "e.h5")
    layers.c.weight.data = layers.c.weight.T.contiguous()
    frame = adump.precision(dump_of(layers.half(), x.half(), "a.h5"), expected)
    assert "as there is in c. If that is a fault" in notes(frame)


def test_an_operator_without_a_reference_is_never_called_enough(x, cli):
    own = adump.record("Own")(lambda x: torch.from_numpy(np.sqrt(abs(x.numpy()))))
    captured(lambda: own(x), "own.h5", torch=False).close()
    shown = cli("precision", "own.h5").out
    assert "1 of 1 operators cannot be evaluated (1 Own; no reference)" in shown
    assert "ENOUGH" not in shown
    frame = adump.precision("own.h5", references={"Own": lambda x: np.sqrt(abs(x))})
    exact = x.abs().sqrt()
    assert frame.attrs["error"] == pytest.approx(error(x.half().abs().sqrt(), exact), 1e-2)


def test_only_what_precedes_another_token_is_compared():
    torch.manual_seed(0)
    model = chain(embed=nn.Embedding(9, 16), head=nn.Linear(16, 9))

    def steps(tokens):
        return [model(torch.tensor([token])) for token in tokens]

    expected = dump_of(steps, [1, 2, 3], "e.h5")
    model.half()
    frame = adump.precision(dump_of(steps, [1, 2, 4], "a.h5"), expected)
    assert frame.attrs["partial"]
    assert "other tokens" in notes(frame)
    assert frame.attrs["error"] < 2e-3


def test_modules_alone_are_judged_by_growth(x, layers):
    for path, model in (("a.h5", coarse(layers, "b")), ("e.h5", layers)):
        captured(lambda model=model: model(x), path, torch="modules").close()
    frame = adump.precision("a.h5", "e.h5")
    added = frame.set_index("module")["added_error"]
    assert added["a"] == 0
    assert added["b"] == pytest.approx(error(coarse(layers, "b")[:2](x), layers[:2](x)))
    assert added["c"] < added["b"] / 2
    assert frame.attrs["keep"] is None
    assert "how the difference grows" in notes(frame)


def test_layers_whose_results_are_unseen_are_kept_with_the_next(x, layers):
    model = coarse(layers, "b")
    merged = nn.Linear(16, 16)
    merged.weight.data, merged.bias.data = model.c.weight @ model.b.weight, model.c(model.b.bias)
    model.b, model.c = nn.Identity(), merged
    frame = adump.precision(dump_of(model, x, "a.h5"), dump_of(layers, x, "e.h5"))
    assert frame.attrs["keep"] == ["b", "c"]
    assert "shows no result of b" in notes(frame)


def test_a_scale_that_moved_between_layers_is_said_to_cancel(x, layers):
    expected = dump_of(layers, x, "e.h5")
    layers.a.weight *= 2
    layers.a.bias *= 2
    layers.b.weight /= 2
    frame = adump.precision(dump_of(layers, x, "a.h5"), expected)
    assert frame.attrs["keep"] == []
    assert "undo the error" in notes(frame)


def test_the_formats_agree_and_the_progress_ends(x, cli):
    path, seen = dump_of(Loud(clamps=False), x, "run.h5"), []
    frame = adump.precision(path, progress=lambda *step: seen.append(step))
    assert seen == sorted(seen)
    assert len(seen) > 5
    assert seen[-1][0] == seen[-1][1]
    data = cli("precision", path, "--json").json
    assert (data["error"], data["keep"]) == ("inf", frame.attrs["keep"])
    rows = list(csv.DictReader(io.StringIO(cli("precision", path, "--csv").out)))
    assert list(rows[0]) == list(data["modules"][0]) == list(frame.columns)
    assert [float(row["effect"]) for row in rows] == list(frame["effect"])
    assert cli("precision", path).out.startswith("KEEP WIDE  1 module:")


def test_long_lists_are_folded_and_names_are_escaped(x, cli):
    norms = nn.Sequential(*(nn.Identity() if at == 5 else Norm() for at in range(24)))
    for norm in norms:
        norm.weight = nn.Parameter(torch.full([16], 300.0))
    path = dump_of(chain(**{"\x1b[m": norms}), 300 * x, "run.h5")
    assert "\\x1b[m.{0-4,6-23}" in cli("precision", path, "--trials", 2).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.h5 --max-error 0", "above 0"),
        ("a.h5 --max-error nan", "above 0"),
        ("a.h5 --trials 1", "trials"),
        ("a.h5 --narrow float32", "under 32 bits"),
        ("a.h5 --narrow flaot16", "float16"),
        ("a.h5 b.h5 --narrow bfloat16", "leave out the expected"),
        ("a.h5 --json --csv", "choose one"),
        ("a.h5 b.h5", "no tensor in common"),
        ("integers.h5", "no floating results"),
    ],
)
def test_bad_input_gets_one_error(arguments, message, cli):
    for name, array in {"a": np.ones(3), "b": np.ones(4), "integers": np.arange(3)}.items():
        write(f"{name}.h5", info(outputs=[array]))
    outcome = cli("precision", *arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
