"""Compiled code runs as it would without a capture, and its generated kernels are judged."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config

import adump
from adump.builders.torch import internals, tracer
from adump.builders.torch.compiled import calls

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def diff_of(call, path):
    with adump.capture(path, torch=True, overwrite=True):
        call()
    return adump.diff(path)


def generated(result):
    return [op for op in result.ops if op.type.startswith("inductor.")]


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_training_step_is_unchanged_and_passes(tmp_path, dtype):
    model, x = block().to(dtype), torch.randn(5, 8).to(dtype)
    compiled, runs = torch.compile(model, fullgraph=True), []

    def step():
        runs.append([y := compiled(x), *torch.autograd.grad(y.sum(), [*model.parameters()])])

    result = diff_of(step, tmp_path / "run.h5")
    step()
    assert all(torch.equal(*pair) for pair in zip(*runs, strict=True))
    assert result.passed
    assert len(generated(result)) >= 4  # two graphs, and a kernel in each
    assert {str(op.verdict) for op in generated(result)} == {"match"}


def test_inductors_injected_fault_is_traced_to_its_operator(tmp_path):
    compiled = torch.compile(block())
    settings = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy", "fx_graph_cache": False}
    with config.patch(settings), torch.no_grad():
        result = diff_of(lambda: compiled(torch.randn(5, 8)), tmp_path / "run.h5")
    (fault,) = result.faults
    assert fault.type.startswith("inductor.cpp_fused")
    assert "aten.relu in 1 gives its input plus 1" in fault.results[0].diagnosis.text
    assert (fault.name.partition("/")[0], fault.call_site.file) == ("Sequential", __file__)
    assert "0.weight" in generated(result)[0].variables.values()


def test_a_capture_compiles_nothing_again(tmp_path):
    compiled, x = torch.compile(block()), torch.randn(5, 8)
    with torch.no_grad():
        compiled(x)
        with torch.compiler.set_stance("fail_on_recompile"):
            result = diff_of(lambda: compiled(x), tmp_path / "run.h5")
            compiled(x)
    assert {str(op.verdict) for op in generated(result)} == {"match"}


class Activation(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.add_module(name, nn.ReLU())

    def forward(self, x):
        return getattr(self, self.name)(x)


def test_a_graph_from_the_cache_names_no_module_of_another_model(tmp_path):
    def fault_in(name):
        torch.compiler.reset()
        counters.clear()
        model = nn.Sequential(nn.Identity(), torch.compile(Activation(name)))
        return diff_of(lambda: model(torch.randn(7)), tmp_path / "run.h5").first_fault

    with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        assert fault_in("first").module == "1.first"
        assert fault_in("first").module == "1.first"
        assert counters["inductor"]["fxgraph_cache_hit"] == 1
        assert fault_in("second").module in ("1", "1.second")


@pytest.mark.parametrize("spoiled", [None, "input", "result"])
def test_a_kernel_that_only_copies_into_another_layout(tmp_path, monkeypatch, spoiled):
    compiled, kernels = torch.compile(nn.Conv2d(8, 8, 3)), []
    record = calls._Calls._kernel

    def kernel(self, found, name, run, *args):
        def wrong(*args):
            run(*args)
            if spoiled == ("result" if kernels[1:] else "input"):
                with internals.undispatched():
                    args[-1][0, 0, 0, 1] += 1

        kernels.append(name)
        return record(self, found, name, wrong, *args)

    monkeypatch.setattr(calls._Calls, "_kernel", kernel)
    with torch.no_grad():
        result = diff_of(lambda: compiled(torch.randn(2, 8, 6, 6)), tmp_path / "run.h5")
    due = {None: "match match", "input": "fault match", "result": "match fault"}[spoiled]
    assert [op.verdict for op in generated(result)[1:]] == due.split()


def test_dynamic_shapes_a_graph_break_and_a_changed_input(tmp_path):
    @torch.compile(dynamic=True)
    def function(x):
        x.mul_(2)
        torch._dynamo.graph_break()
        return x.softmax(-1)

    result = diff_of(lambda: [function(torch.randn(n, 9)) for n in (3, 5)], tmp_path / "run.h5")
    assert [op.type for op in result.ops].count("inductor.graph") == 4
    assert result.passed
    assert all(op.verdict == "match" for op in result.ops if op.type == "inductor.graph")


@adump.record("Squash")
def squash(x):
    return 2 * torch.tanh(x)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_recorded_function_in_compiled_code(monkeypatch, fullgraph):
    monkeypatch.setattr(tracer, "_inlined", set())
    sizes, x = [], torch.randn(4)

    def backend(graph, inputs):
        sizes.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return graph.forward

    compiled = torch.compile(lambda x: squash(x.sin()).cos(), backend=backend, fullgraph=fullgraph)
    before = compiled(x)
    with adump.capture("run.h5"):
        during = compiled(x)
        squash(x)
    dump = adump.open("run.h5")
    assert torch.equal(before, during)
    assert sizes == ([4, 4] if fullgraph else [4, 1, 2, 1])
    assert len(dump.ops) == (1 if fullgraph else 2)
    assert ("fullgraph" in str(dump.metadata.get("unrecorded"))) == fullgraph


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_that_cancels_in_its_tail_is_no_fault(tmp_path, dtype):
    def gelu(x):
        x = x.view(2, 32, -1)
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    x = torch.linspace(-6, 2, 64 * 256).view(64, 256).to(dtype).requires_grad_()
    seeds = torch.randn(2, 32, 256).to(dtype)
    result = diff_of(lambda: torch.compile(gelu)(x).backward(seeds), tmp_path / "run.h5")
    assert {str(op.verdict) for op in generated(result)} == {"match"}


def test_a_cast_that_a_kernel_stores_before_it_sums_is_no_fault(tmp_path):
    """The gradient of attention's key bias is such a sum, and zero but for that rounding."""

    def joined(*heads):
        parts = [(x * 0.35).bfloat16().permute(1, 0, 2).reshape(32, -1) for x in heads]
        return (whole := torch.cat(parts, 1)), whole.sum(0, dtype=torch.float32)

    x = torch.randn(2, 16, 32, 64, generator=torch.Generator().manual_seed(0)) + 3
    x[0, :4] -= x[0, :4].mean(1, keepdim=True)
    x[0, 4:] *= 1e-2
    x[1] *= 1e-2
    result = diff_of(lambda: torch.compile(joined)(x[0].clone(), x[1].clone()), tmp_path / "run.h5")
    assert {str(op.verdict) for op in generated(result)} == {"match"}
