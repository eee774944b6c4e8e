"""Faults at each stage of `torch.compile`. Most graphs here need no C++ compiler, for speed."""

import re
from functools import partial

import pytest
import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering

import adump
from adump.builders.torch import internals
from adump.builders.torch.compiled import calls

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def uncached():
    torch.manual_seed(0)
    torch.compiler.reset()
    with config.patch(fx_graph_cache=False):
        yield


def diff_of(function, *args):
    with adump.capture("run.h5", torch=True, overwrite=True):
        function(*args)
    return adump.diff("run.h5", strict=True)


def matrices():
    return torch.randn(8, 8), torch.randn(8, 8)


def product(x, y):
    return torch.mm(x, y)


@pytest.fixture
def edit_wrapper(monkeypatch):
    """Change the Python code that Inductor generates around its kernels."""
    generate = GraphLowering.codegen

    def edit(pattern, replacement):
        def edited(self):
            wrapper, kernels = generate(self)
            wrapper.value = re.sub(pattern, replacement, wrapper.value)
            return wrapper, kernels

        monkeypatch.setattr(GraphLowering, "codegen", edited)

    return edit


@pytest.fixture
def spoil_kernel(monkeypatch):
    """Have a function change the arguments of each generated kernel after it has run."""
    record = calls._Calls._kernel

    def spoil(change):
        def kernel(self, found, name, run, *args):
            def wrong(*args):
                run(*args)
                with internals.undispatched():
                    change(*args)

            return record(self, found, name, wrong, *args)

        monkeypatch.setattr(calls._Calls, "_kernel", kernel)

    return spoil


def swap_factors(graph):
    for node in graph.nodes:
        if node.target in (torch.mm, aten.mm.default):
            node.args = node.args[::-1]


@pytest.mark.parametrize("stage", ["pre_grad_custom_pass", "joint_custom_post_pass", None])
def test_a_wrong_pass_or_decomposition(stage):
    wrong = {} if stage else {aten.mm.default: lambda x, y: torch.addmm(x, x, y)}
    table = select_decomp_table() | wrong
    compiled = torch.compile(product, backend=partial(compile_fx, decompositions=table))
    x, y = matrices()
    with config.patch({stage: swap_factors} if stage else {}):
        (fault,) = diff_of(compiled, x.requires_grad_(), y).faults
    found = fault.results[0].comparison
    assert fault.type == "inductor.graph"
    assert found.worst.expected == pytest.approx((x @ y)[found.worst.index].item(), abs=1e-5)
    assert "a pass or a decomposition" in found.notes[0]
    assert "aten.mm" in found.notes[1]
    assert len(adump.diff("run.h5").faults) == 1  # the first diff has closed its dump


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("buf0", None),
        ("buf0.double()", "is float64, where the graph gives float32"),
        ("kept.copy_(buf0)", "shares memory with input"),
        ("[buf0, kept.zero_()][0]", "overwrote its caller's tensor"),
    ],
)
def test_what_a_graph_owes_its_caller(cli, edit_wrapper, returned, words):
    edit_wrapper(
        r"(?s)args\.clear\(\)(.*)return \(buf0, \)", rf"kept = args[0]\1return ({returned}, )"
    )
    result = diff_of(torch.compile(product), *matrices())
    assert [fault.type for fault in result.faults] == (["inductor.graph"] if words else [])
    assert words in cli("diff", "run.h5").out if words else (result.passed and not result.notes)


def test_a_graph_from_before_the_capture_says_what_is_not_checked():
    compiled = torch.compile(product)
    compiled(*matrices())
    assert "not held against the program's own" in diff_of(compiled, *matrices()).notes[0]


def test_a_gradient_that_is_taken_inside_the_graph():
    def pulled(x, y):
        return torch.func.vjp(partial(product, y), x)[1](y)

    result = diff_of(torch.compile(pulled), *matrices())
    assert (result.passed, [*result.notes]) == (True, [])


def test_a_result_that_is_left_uninitialised_may_hold_anything(edit_wrapper):
    edit_wrapper(
        r"empty_strided_cpu\(\(3, .*", "torch.frombuffer(bytearray(12 * b'7'), dtype=torch.float32)"
    )
    assert diff_of(torch.compile(lambda x, y: (x @ y, torch.empty(3))), *matrices()).passed


def test_both_branches_of_a_cond(edit_wrapper):
    edit_wrapper("alpha=1", "alpha=2")
    branches = product, lambda x, y: torch.addmm(x, x, y)
    compiled = torch.compile(lambda test, *args: torch.cond(test, *branches, args))
    assert diff_of(compiled, torch.tensor(True), *matrices()).passed
    (fault,) = diff_of(compiled, torch.tensor(False), *matrices()).faults
    assert "alpha=2" in fault.reason


def test_a_wrong_library_call_is_not_blamed_on_the_next_kernel(edit_wrapper):
    edit_wrapper("alpha=1", "alpha=2")
    compiled = torch.compile(lambda x, y: torch.addmm(x, x, y).relu())
    (fault,) = diff_of(compiled, *matrices()).faults
    assert fault.type == "inductor.graph"
    assert "aten.addmm.out has alpha=2 where the graph has 1" in fault.reason


@torch.library.custom_op("adump_compiled_tests::negate", mutates_args=())
def negate(x: torch.Tensor) -> torch.Tensor:
    return -x


negate.register_fake(torch.empty_like)


def test_a_wrong_constant_in_a_kernel_before_a_custom_operator(spoil_kernel):
    def scores(x, factor=2, shift=0.25, fill=-torch.inf):
        return torch.where(x < -0.5, fill, x * factor + shift)

    compiled, x = torch.compile(lambda x: negate(scores(x))), torch.randn(8, 8)
    for change, words in (
        ({"factor": 3}, "aten.mul takes 3 for 2"),
        ({"shift": 0.001}, "aten.add takes 0.001 for 0.25"),
        ({"shift": 0}, "aten.add is left out"),
        ({"fill": torch.inf}, "takes inf for -inf"),
    ):
        spoil_kernel(lambda x, result, change=change: result.copy_(scores(x, **change)))
        (fault,) = diff_of(compiled, x).faults
        assert fault.type.startswith("inductor.cpp_fused")
        assert words in fault.results[0].diagnosis.text


def test_the_rate_of_a_dropout(spoil_kernel):
    def drop_everything(*args):
        for tensor in args:
            if tensor.shape == x.shape and tensor.data_ptr() != x.data_ptr():
                tensor.zero_()

    compiled = torch.compile(lambda x: torch.nn.functional.dropout(x, 0.25))
    x = torch.randn(32, 32, requires_grad=True)
    assert not diff_of(compiled, x).faults
    spoil_kernel(drop_everything)
    (fault,) = diff_of(compiled, x).faults
    assert "keeps 0.0% of 1,024 elements, where the graph keeps 75.0%" in fault.reason
