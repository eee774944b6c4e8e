"""Capture leaves a GPU's program as it is, and the diff tells its rounding from its faults."""

import numpy as np
import pytest
import torch
from torch import nn

import adump
from tests.support.torch_faults import FAULTS, Planted
from tests.support.torch_models import captured, language, only, residual, train_step

MODELS = pytest.mark.parametrize("make", [language, residual])
BUSY_CYCLES = 10**9  # about half a second: far longer than capture takes to read a tensor


def on(device, job):
    return [part.to(device) for part in job]


def diff_of(call, **options):
    with adump.capture("run.h5", torch=True, overwrite=True):
        call()
    return adump.diff("run.h5", **options)


def assert_passes(result, *types):
    """No alarm, and not because the operators that matter went unchecked."""
    assert [(op.name, op.reason) for op in result.faults] == []
    assert result.passed
    for part in types:
        assert {str(op.verdict) for op in result.ops if part in op.type} == {"match"}, part


@MODELS
def test_results_and_random_state_are_bit_identical(device, make):
    """Only the forward pass: a GPU's backward kernels add in any order."""
    runs = []

    def run():
        model, inputs, _ = on(device, make())
        runs.append([model(inputs), torch.rand(8, device=device)])

    run()
    captured(run).close()
    assert all(torch.equal(*pair) for pair in zip(*runs, strict=True))


@MODELS
def test_a_training_step_passes(device, make):
    job = on(device, make())
    assert_passes(diff_of(lambda: train_step(*job)), "aten.addmm", "_norm")


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_kernel_is_the_only_fault(device, name):
    model, inputs, _ = on(device, language())
    with Planted(FAULTS[name], model.blocks[1]), torch.no_grad():
        result = diff_of(lambda: model(inputs))
    assert {op.type for op in result.faults} == {FAULTS[name].type}
    assert all(op.module.startswith("blocks.1") for op in result.faults)


@pytest.fixture
def tf32():
    """Turn it on for products. Convolutions use it by default."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def test_tf32_raises_no_alarm(device, tf32):
    a, images = torch.randn(256, 256, device=device), torch.randn(2, 32, 16, 16, device=device)
    convolution = nn.Conv2d(32, 32, 3).to(device)
    assert_passes(diff_of(lambda: (a @ a, convolution(images))), "aten.mm", "aten.convolution")
    with adump.open("run.h5") as dump:
        for kind in "aten.mm.default", "aten.convolution.default":
            assert (only(dump, kind).precision == "tf32") == (device.type == "cuda")


@MODELS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_raises_no_alarm(device, make, dtype):
    model, inputs, _ = on(device, make())
    with torch.autocast(device.type, dtype):
        assert_passes(diff_of(lambda: model(inputs)), "aten.addmm")


def test_a_result_on_a_side_stream_is_read_once_it_is_there(cuda):
    x, out = torch.arange(1000.0, device=cuda), torch.zeros(1000, device=cuda)
    side = torch.cuda.Stream(cuda)
    side.wait_stream(torch.cuda.current_stream(cuda))

    @adump.record("Double")
    def slow_double(x, out):
        torch.cuda._sleep(BUSY_CYCLES)
        torch.mul(x, 2, out=out)

    with torch.cuda.stream(side), captured(lambda: slow_double(x, out), torch=False) as dump:
        assert np.array_equal(dump.ops[0].outputs[0].numpy(), 2 * np.arange(1000))


def test_capture_does_not_wait_for_another_stream(cuda):
    x, side = torch.ones(8, device=cuda), torch.cuda.Stream(cuda)
    with adump.capture("run.h5", torch=True):
        x + x  # to load a kernel or allocate memory may wait for the whole device
        with torch.cuda.stream(side):
            torch.cuda._sleep(10 * BUSY_CYCLES)
        x + x
        assert not side.query()
    side.synchronize()


def test_a_cuda_graph_is_captured_and_replays(cuda):
    model, x = nn.Linear(64, 64).to(cuda).requires_grad_(False), torch.randn(8, 64, device=cuda)
    graph = torch.cuda.CUDAGraph()
    model(x)  # cuBLAS cannot start inside a graph
    with adump.capture("run.h5", torch=True):
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_()
        graph.replay()
    torch.testing.assert_close(y, model(x))
    result = adump.diff("run.h5")
    assert not result.faults
    assert any("device graph" in text for text in result.unrecorded)


def test_a_compiled_model_is_unchanged_and_passes(device):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()).to(device)
    compiled, x, runs = torch.compile(model), torch.randn(8, 64, device=device), []
    with torch.no_grad():
        result = diff_of(lambda: runs.append(compiled(x)))
        assert torch.equal(runs[0], compiled(x))
    assert_passes(result, "inductor.graph", "_fused_")


def test_inductors_injected_fault_is_named(device):
    from torch._inductor import config

    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).to(device)
    backend = "cpp" if device.type == "cpu" else "triton"
    settings = {f"{backend}.inject_relu_bug_TESTING_ONLY": "accuracy", "fx_graph_cache": False}
    with config.patch(settings), torch.no_grad():
        result = diff_of(lambda: torch.compile(model)(torch.randn(8, 64, device=device)))
    (fault,) = result.faults
    assert fault.type.startswith("inductor.")
    assert "relu" in fault.type


def test_a_triton_kernel_passes_and_its_short_grid_is_a_fault(device):
    from tests.gpu.triton_kernels import add

    x, y = torch.randn(2, 200, device=device)

    def launch(blocks):
        add[(blocks,)](x, y, torch.zeros_like(x), 200, 64)

    references = {"triton.add": lambda x, y: x + y}
    assert_passes(diff_of(lambda: launch(4), references=references), "triton.add")
    (fault,) = diff_of(lambda: launch(3), references=references).faults
    assert "192..199" in fault.diagnosis.where


def test_a_triton_product_in_tf32_raises_no_alarm(device):
    from tests.gpu.triton_kernels import product

    a, b, out = torch.randn(3, 64, 64, device=device)
    references = {"triton.product": lambda a, b: a @ b}
    result = diff_of(lambda: product[(1,)](a, b, out, 64), references=references)
    assert_passes(result, "triton.product")


def test_a_sweep_moves_its_inputs_to_the_device(device):
    def short(x):
        assert x.device.type == device.type
        return x[:64].sum()

    options = {"framework": "torch", "device": str(device), "isolate": False, "trials": 20}
    assert adump.check(lambda x: x.sum(), lambda x: x.sum(), "n", **options).passed
    assert adump.check(short, lambda x: x.sum(), "n", **options).smallest == {"n": 65}
