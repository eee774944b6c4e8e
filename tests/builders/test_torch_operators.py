import contextlib
import inspect
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

import adump
from adump.model.values import TensorRef
from tests.support.torch_models import Block, captured, language, only, residual, train_step


@torch.library.custom_op("adump_test::triple", mutates_args=())
def triple(x: torch.Tensor, bias: float) -> torch.Tensor:
    return 3 * x + bias


def test_an_operator_has_its_arguments_module_line_and_device():
    model, ids, _ = language()
    with captured(lambda: model(ids)) as dump:
        op = dump.op("blocks.1.norm/native_layer_norm")
        assert (op.type, op.module) == ("aten.native_layer_norm.default", "blocks.1.norm")
        assert list(op.arguments) == ["input", "normalized_shape", "weight", "bias", "eps"]
        assert op.attrs == {"normalized_shape": [64], "eps": 1e-5}
        assert op.call_site.file == inspect.getfile(Block)
        assert "self.norm(x)" in op.call_site.code
        assert op.inputs[0].device == op.context["device"] == "cpu"


def test_backward_operators_have_the_module_and_line_of_their_forward():
    with captured(lambda: train_step(*language())) as dump:
        found = [op for op in dump.ops if op.type == "aten.gelu_backward.default"]
        assert [op.name for op in found] == [f"blocks.{n}.act/backward/gelu_backward" for n in "10"]
        assert all("self.act(" in op.call_site.code for op in found)


def test_a_checkpointed_module_keeps_its_path():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    with captured(lambda: Model()(torch.ones(2, 3)).sum().backward()) as dump:
        names = [op.name for op in dump.ops if "tanh" in op.type]
    assert names == ["inner.1/tanh", "inner.1/backward/tanh", "inner.1/backward/tanh_backward"]


@pytest.mark.parametrize("build", [language, residual])
@pytest.mark.parametrize(
    "settings",
    [{"torch": True}, {"torch": "modules"}, {"torch": True, "poison": True, "last": 4}],
)
def test_results_and_random_state_are_as_without_capture(build, settings):
    def run(capture):
        model, inputs, labels = build()
        with capture:
            loss = train_step(model, inputs, labels)
            with torch.inference_mode():
                result = model(inputs)
        return [loss, result, torch.get_rng_state(), *model.state_dict().values()]

    plain = run(contextlib.nullcontext())
    recorded = run(adump.capture("run.h5", **settings))
    assert all(torch.equal(*pair) for pair in zip(plain, recorded, strict=True))


def test_inference_mode_gives_the_same_computing_operators():
    model, ids, _ = language()
    types = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), captured(lambda: model.eval()(ids)) as dump:
            types.append([op.type for op in dump.ops if op.context.get("computes", True)])
    assert types[0] == types[1]


def test_in_place_out_and_aliased_arguments():
    x, out = torch.tensor([1.0, 2.0]), torch.empty(0)

    def run():
        x.add_(x)
        torch.mul(x, x, out=out)
        torch.sub(x, out, out=x)

    with captured(run) as dump:
        values = [[t.numpy().tolist() for t in op.tensors] for op in dump.ops]
        assert dump.ops[1].arguments["out"] == TensorRef(adump.TensorType.OUTPUT, 0)
    assert values == [
        [[1, 2], [1, 2], [2, 4]],
        [[2, 4], [2, 4], [4, 16]],
        [[2, 4], [4, 16], [-2, -12]],
    ]
    assert adump.diff("run.h5", strict=True).passed


def test_tensor_lists_and_what_is_written_without_being_returned():
    pair, norm = [torch.ones(2), torch.zeros(3)], nn.BatchNorm1d(1, momentum=0.5)

    def run():
        torch._foreach_add_(pair, 1)
        norm(torch.cat(pair)[:, None])

    with captured(run) as dump:
        added = only(dump, "aten._foreach_add_.Scalar").outputs
        assert [tensor.numpy().tolist() for tensor in added] == [[2, 2], [1, 1, 1]]
        assert [t.shape for t in only(dump, "aten.cat.default").inputs] == [(2,), (3,)]
        outputs = {t.name: t for t in only(dump, "aten.native_batch_norm.default").outputs}
        assert outputs["running_mean"].numpy() == pytest.approx([0.7])


def test_autocast_records_what_the_kernel_got():
    model, ids, labels = language()
    with (
        torch.autocast("cpu", torch.bfloat16),
        captured(lambda: train_step(model, ids, labels)) as dump,
    ):
        assert {t.dtype_name for t in dump.op("blocks.0.up/addmm").tensors} == {"bfloat16"}
    assert adump.diff("run.h5").passed


def test_uninitialised_memory_leaves_no_trace():
    def run(junk):
        def fill():
            buffer = torch.empty(2, 3)
            buffer[0].copy_(row)
            buffer[1].fill_(2)
            return buffer.t() + 1

        row = torch.ones(3)
        with junk, captured(fill, f"{len(list(Path().iterdir()))}.h5") as dump:
            assert not only(dump, "aten.empty.memory_format").outputs[0].digest
            assert only(dump, "aten.t.default").outputs[0].digest

    class Junk(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result.normal_() if "empty" in str(func) else result

    run(Junk())
    run(Junk())
    assert adump.diff("0.h5", "1.h5", strict=True).passed


def test_a_backends_partly_unwritten_workspace_is_no_result():
    lstm, x = nn.LSTM(4, 4), torch.randn(3, 2, 4)
    with captured(lambda: lstm(x)) as dump:
        assert all(tensor.dtype_name != "uint8" for op in dump.ops for tensor in op.outputs)


def test_views_store_no_data_and_a_transposed_weight_is_stored_once():
    weight, x = torch.randn(512, 512), torch.randn(1, 512)
    with captured(lambda: (x @ weight, x @ weight.t(), weight[::2])) as dump:
        view = only(dump, "aten.t.default")
        assert not any(tensor.has_data for tensor in view.tensors)
        assert view.outputs[0].digest == dump.ops[0].inputs[1].digest
        assert np.array_equal(dump.ops[2].inputs[1].numpy(), weight.numpy().T)
    assert Path("run.h5").stat().st_size < 1.4 * weight.nbytes


def test_a_small_slice_does_not_read_its_large_base():
    base = torch.ones(1000, 1000)
    with captured(lambda: base[3]) as dump:
        assert [bool(tensor.digest) for tensor in dump.ops[0].tensors] == [False, True]


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*(getattr(arg, "inner", arg) for arg in args), **(kwargs or {})))


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning:tests", "ignore:.*(beta|prototype|deprecated)")
@pytest.mark.parametrize("setting", [True, "modules"])
@pytest.mark.parametrize(
    ("make", "readable"),
    [
        (lambda x: x.to_sparse(), False),
        (lambda x: x.to_sparse_csr(), False),
        (lambda x: x.to("meta"), False),
        (lambda x: x.to_mkldnn(), False),
        (lambda x: torch.nested.nested_tensor([x, x[:1]]), False),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), False),
        (lambda x: x.as_subclass(Tagged), True),
        (lambda x: x[:1, 1], True),
        (Wrapper, None),
    ],
)
def test_unusual_tensors_never_crash_the_run(make, readable, setting):
    tensor = make(torch.eye(3))
    with captured(lambda: nn.ReLU()(tensor), torch=setting) as dump:
        (op,) = (op for op in dump.ops if op.name.endswith(("relu", "ReLU")))
        # A wrapper's own operators are recorded, on the plain tensors inside it.
        assert op.inputs[0].has_data == (setting is True if readable is None else readable)
        assert op.status == "ok"
        assert op.inputs[0].has_data or op.inputs[0].note
    assert adump.diff("run.h5").first_fault is None


def test_function_transforms_and_compiled_code_run():
    x, model = torch.randn(4, 3), nn.Linear(3, 1)
    per_row = torch.vmap(torch.func.grad(lambda row: model(row).sin().sum()))
    compiled = torch.compile(model, backend="eager")
    with adump.capture("run.h5", torch=True):
        results = per_row(x), compiled(x)
    assert torch.equal(results[0], per_row(x))
    assert torch.equal(results[1], model(x))
    assert adump.diff("run.h5").passed


def test_a_custom_operator_is_judged_by_the_users_reference():
    x = torch.randn(5)
    with captured(lambda: triple(x, 0.5)) as dump:
        assert [(op.type, op.attrs) for op in dump.ops] == [
            ("adump_test.triple.default", {"bias": 0.5})
        ]
    assert adump.diff("run.h5").ops[0].verdict == "unchecked"
    adump.reference("adump_test.triple.default")(lambda x, bias: 3 * x + bias)
    assert adump.diff("run.h5").passed
    adump.reference("adump_test.triple.default")(lambda x, bias: 3 * x)
    assert adump.diff("run.h5").first_fault.index == 0


@pytest.mark.parametrize("fail", [lambda x: x @ x, lambda x: x.view(7)])
def test_a_failing_operator_is_recorded_and_raises_as_usual(fail):
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="shape"):
        captured(lambda: fail(x))
    with adump.open("run.h5") as dump:
        assert [(op.status, op.inputs[0].shape) for op in dump.ops] == [("failed", (2, 3))]


def test_a_lower_matmul_precision_is_declared():
    x = torch.ones(2, 2)
    torch.set_float32_matmul_precision("medium")
    try:
        with captured(lambda: (x @ x, x + x)) as dump:
            assert [op.precision for op in dump.ops] == ["bfloat16", ""]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_adumps_own_reading_is_not_recorded():
    x = torch.tensor([1j]).conj()
    with captured(lambda: (adump.compare(x, x), torch.ones(1))) as dump:
        assert [op.type for op in dump.ops] == ["aten.ones.default"]


def test_an_unmodified_script_with_loader_workers(cli):
    Path("infer.py").write_text(
        "import torch\n"
        "rows = torch.utils.data.DataLoader(torch.ones(4, 3), 2, num_workers=1)\n"
        "for batch in rows: torch.nn.Linear(3, 1)(batch)\n"
    )
    command = [sys.executable, "-m", "adump", "run", "--torch", "-o", "run.h5", "infer.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "forked" not in done.stderr
    report = cli("diff", "run.h5", "--json")
    assert report.code == 0
    assert [op["verdict"] for op in report.json["ops"] if "addmm" in op["type"]] == ["match"] * 2


def test_filters_apply():
    model, ids, _ = language()
    with captured(lambda: model(ids), names="blocks.1.*", types="aten.addmm.*") as dump:
        assert [op.module for op in dump.ops] == ["blocks.1.qkv", "blocks.1.up", "blocks.1.down"]


def test_closing_in_any_order_or_thread_ends_the_recording():
    call = nn.Module._call_impl
    first = adump.capture("first.h5", torch=True)
    torch.ones(1)
    closer = threading.Thread(target=first.close)
    closer.start()
    closer.join()
    with captured(lambda: torch.zeros(1)) as second, adump.open("first.h5") as dump:
        assert [op.name for op in (*dump.ops, *second.ops)] == ["ones", "zeros"]
    assert _get_current_dispatch_mode() is None
    assert nn.Module._call_impl is call


def test_a_bad_setting_or_a_missing_torch_leaves_no_file(monkeypatch):
    with pytest.raises(adump.AdumpError, match='True, False or "modules"'):
        adump.capture("run.h5", torch="module")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(adump.AdumpError, match="pip install torch"):
        adump.capture("run.h5", torch=True)
    assert not Path("run.h5").exists()


def test_small_tensors_are_recorded_as_on_the_general_path():
    x = torch.arange(24.0).view(2, 3, 4)
    views = x, x.permute(2, 0, 1), x[:, :1, ::2], x[:1].transpose(0, 2), x[0, 0, 0], x[:0]
    views += x[0].expand(2, 3, 4), x.bfloat16().mT, x > 3

    def tensors(path, **settings):
        with captured(lambda: [view.detach().clone() for view in views], path, **settings) as dump:
            return [
                (
                    t.digest,
                    t.strides,
                    t.memory_strides,
                    t.device,
                    t.note,
                    t.has_data and t[...].tolist(),
                )
                for op in dump.ops
                for t in op.tensors
            ]

    assert tensors("fast.h5") == tensors("general.h5", max_bytes=1 << 30)  # a budget turns it off
