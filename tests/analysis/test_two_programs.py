"""Two runs of one model whose operators, precisions or frameworks differ."""

from pathlib import Path

import pytest
import torch
from torch import nn

import adump
from tests.support.decoder import IDS, Decoder
from tests.support.onnx_models import capture_model, normal, parsed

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


def test_an_extra_step_is_blamed_and_not_what_reads_it():
    port = Decoder(fused=True).bfloat16()
    port.layers[0].up.register_forward_hook(lambda module, args, result: result * 1.02)
    result = against_eager(port)
    assert blamed(result) == ["layers.0.up"]
    assert result.first_fault.type == "aten.mul.Tensor"


@pytest.mark.parametrize(("fused", "other"), [(True, "v"), (False, "k"), (True, "o")])
def test_swapped_weights_are_named(fused, other):
    port = Decoder(fused).bfloat16()
    one, two = port.layers[1].attention.q, port.layers[1].attention.get_submodule(other)
    one.weight, two.weight = two.weight, one.weight
    result = against_eager(port)
    assert set(blamed(result)) <= {"layers.1.attention.q", f"layers.1.attention.{other}"}
    assert "weight is swapped with layers.1.attention." in result.first_fault.reason


def test_a_child_that_only_the_port_has_is_not_blamed_for_its_parent():
    port = Decoder(fused=True)
    attention = port.layers[1].attention
    attention.qkv = nn.Linear(32, 96, bias=False)
    attention.qkv.weight.data = torch.cat([getattr(attention, name).weight for name in "qkv"])

    def in_the_wrong_order(x):
        q, v, k = attention.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return attention.o(mixed.transpose(1, 2).flatten(2))

    attention.forward = in_the_wrong_order
    assert blamed(against_eager(port)) == ["layers.1.attention"]


def test_a_wrong_part_of_a_result_is_the_fault_of_who_took_it():
    port = Decoder(fused=True)
    port.forward = lambda ids: port.head(port.layers(port.embed(ids.repeat(1, 2))[:, 1:9]))
    assert blamed(against_eager(port)) == ["Decoder"]


def test_a_wrong_tensor_with_several_readers_is_one_fault():
    port = Decoder(fused=True).bfloat16()
    layer = port.layers[1]

    def without_the_norm(x):
        layer.norm(x)
        x = x + layer.attention(x)
        return x + layer.down(layer.act(layer.up(x)))

    layer.forward = without_the_norm
    assert len(against_eager(port).faults) == 1


class Turns(nn.Module):
    def __init__(self, swapped):
        super().__init__()
        self.swapped = swapped

    def forward(self, x):
        return (x.sin(), x.cos()) if self.swapped else (x.cos(), x.sin())


class Mix(nn.Module):
    def forward(self, x, first, second):
        return x * first + x.flip(-1) * second


class Turning(nn.Module):
    def __init__(self, swapped):
        super().__init__()
        self.turns, self.mix = Turns(swapped), Mix()

    def forward(self, x):
        return self.mix(x, *self.turns(x * 3))


def test_results_in_the_wrong_order_are_the_fault_of_who_returned_them():
    x = torch.linspace(-1, 2, 48).view(4, 12)
    result = compare(lambda: Turning(swapped=True)(x.bfloat16()), lambda: Turning(False)(x))
    assert blamed(result) == ["turns"]
    assert "turns returns another tensor as its output 0" in result.first_fault.reason


def test_a_module_that_is_no_member_counts_as_its_caller():
    def with_helper(helper):
        model = Decoder()
        model.layers[1].act.forward = lambda x: helper(x)
        return lambda: model(IDS)

    with torch.no_grad():
        result = compare(with_helper(nn.LeakyReLU(0.2)), with_helper(nn.LeakyReLU(0.1)))
    assert blamed(result) == ["layers.1.act"]


def test_a_call_that_is_left_out_is_the_fault_of_the_caller():
    def twice(model):
        model(IDS), model(IDS // 2)

    port, golden, kept = Decoder(fused=True), Decoder(), []
    attention = port.layers[1].attention

    def with_stale_values(x):
        kept[:] = kept or [attention.v(x)]
        parts = (
            t.unflatten(-1, (2, -1)).transpose(1, 2)
            for t in (attention.q(x), attention.k(x), *kept)
        )
        mixed = nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        return attention.o(mixed.transpose(1, 2).flatten(2))

    attention.forward = with_stale_values
    with torch.no_grad():
        result = compare(lambda: twice(port), lambda: twice(golden))
    assert set(blamed(result)) == {"layers.1.attention"}


class Attend(nn.Module):
    def __init__(self, form, scale):
        super().__init__()
        self.form, self.scale = form, scale

    def forward(self, x, mask):
        if self.form == "attend":
            return nn.functional.scaled_dot_product_attention(x, x, x, mask, scale=self.scale)
        scores = x @ x.mT * self.scale
        scores = scores.masked_fill(mask, -1e9) if self.form == "hide" else scores + mask
        return scores.softmax(-1) @ x


class Masking(nn.Module):
    """It makes a causal mask, of flags in either sense or of numbers to add."""

    def __init__(self, form, diagonal=0, scale=0.5):
        super().__init__()
        self.attend, self.diagonal = Attend(form, scale), diagonal

    def forward(self, x):
        if self.attend.form == "add":
            return self.attend(x, torch.full((6, 6), -1e9).triu(1 + self.diagonal))
        shown = torch.ones(6, 6, dtype=bool).tril(self.diagonal)
        return self.attend(x, ~shown if self.attend.form == "hide" else shown)


@pytest.mark.parametrize("forms", [("attend", "add"), ("hide", "add"), ("add", "hide")])
def test_a_wrong_mask_in_another_form_is_the_fault_of_who_made_it(forms):
    x = torch.linspace(-20, 20, 48).sin().view(1, 1, 6, 8)

    def against_right(**bug):
        return compare(lambda: Masking(forms[0], **bug)(x), lambda: Masking(forms[1])(x))

    assert against_right().passed
    assert blamed(against_right(diagonal=1)) == ["Masking"]
    assert blamed(against_right(scale=0.4)) == ["attend"]


def test_a_mask_that_is_not_passed_on_is_the_fault_of_the_caller():
    class Padded(nn.Module):
        def __init__(self, form, passes_it):
            super().__init__()
            self.attend, self.passes_it = Attend(form, 0.5), passes_it

        def forward(self, x, length):
            shown = (torch.arange(6) < length).expand(6, 6)
            mask = shown if self.attend.form == "attend" else torch.where(shown, 0, -1e9)
            return self.attend(x, mask if self.passes_it else None)

    x = torch.linspace(-20, 20, 48).sin().view(1, 1, 6, 8)
    result = compare(lambda: Padded("attend", False)(x, 4), lambda: Padded("add", True)(x, 4))
    assert blamed(result) == ["Padded"]
    assert "attend is not given the mask" in result.first_fault.reason


def test_fused_attention_may_give_a_gradient_that_nobody_wants():
    def train(fused):
        model = Decoder(fused=fused).requires_grad_(False)
        model.layers[0].attention.v.requires_grad_()
        return lambda: model(IDS).square().mean().backward()

    assert compare(train(fused=True), train(fused=False)).passed


class Gated(nn.Module):
    def __init__(self, product):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.product = nn.Linear(8, 8), nn.Linear(8, 8), product

    def forward(self, x):
        return self.product(self.gate(x), self.up(x))


@pytest.mark.parametrize("wrong", [0, 1])
def test_one_wrong_gradient_of_two_does_not_spoil_the_other(wrong):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return gate * up

        @staticmethod
        def backward(ctx, grad):
            factors = list(ctx.saved_tensors[::-1])
            factors[wrong] = factors[wrong].flip(0)
            return grad * factors[0], grad * factors[1]

    x = torch.linspace(-20, 20, 32).sin().view(4, 8)
    port, golden = Gated(Product.apply), Gated(torch.mul)
    result = compare(*(lambda m=m: m(x).square().sum().backward() for m in (port, golden)))
    assert set(blamed(result)) == {"Gated"}


def test_trained_parameters_are_results_though_the_model_runs_again():
    def train(rate):
        model, x = Gated(torch.mul), torch.linspace(-1, 2, 32).view(4, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        return lambda: (model(x).square().mean().backward(), optimizer.step(), model(x))

    result = compare(train(0.2), train(0.1))
    assert "up.weight" in [output.name for output in result.outputs if not output.close]


def test_gradients_may_be_cleared_in_place_or_dropped():
    def train(drop):
        model, x = Gated(torch.mul), torch.linspace(-1, 2, 32).view(4, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return lambda: (model(x).sum().backward(), optimizer.step(), optimizer.zero_grad(drop))

    assert compare(train(drop=False), train(drop=True)).passed


def test_a_lost_gradient_is_named_and_not_the_sum_that_lacks_it():
    x = torch.linspace(-20, 20, 32).sin().view(4, 8)

    def train(detached):
        model = nn.Sequential(nn.Linear(8, 8), Gated(torch.mul))
        model[0].load_state_dict(model[1].up.state_dict())
        model[1].up = up = nn.Tanh()
        if detached:
            up.forward = lambda x: x.detach().tanh()
        return lambda: model(x).square().sum().backward()

    (fault,) = compare(train(detached=True), train(detached=False)).faults
    assert fault.name == "1.up/backward/tanh_backward"


def test_a_fault_in_an_optimizer_names_its_parameter(cli):
    def train(dtype, eps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8, bias=False)).to(dtype)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, eps=eps)
        x = torch.linspace(-1, 2, 32).view(4, 8).to(dtype)
        return lambda: (model(x).square().mean().backward(), optimizer.step())

    (fault,) = compare(train(torch.bfloat16, 1e-3), train(torch.float32, 1e-8)).faults
    assert "0.weight" in fault.variables.values()
    assert "0.weight" in cli("diff", "a.h5", "e.h5").out.partition("aten.add_")[2]


def test_an_onnx_output_counts_though_a_later_node_reads_it():
    def run(scale):
        text = f"""(float[4, 8] x) => (float[4, 8] hidden, float[4, 8] scores) {{
            scale = Constant<value_float = {scale}>()
            hidden = Add(x, scale)
            scores = Softmax(hidden)
        }}"""
        return capture_model(parsed(text), {"x": normal(4, 8)}, optimised="off")

    result = adump.diff(run(2.0), run(1.0))  # the softmax is the same
    assert not result.passed
    assert [output.close for output in result.outputs] == [False, True]
