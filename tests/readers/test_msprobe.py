import json
import math
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import adump
from adump import AdumpError
from adump.model.records import CallSite, Statistics
from adump.model.values import TensorRef
from adump.storage.verify import find_damage

# Written by msprobe itself, from the model in fixtures/make_msprobe.py.
REAL = Path(__file__).parent / "fixtures" / "msprobe"
X = np.arange(6, dtype=np.float32).reshape(2, 3)
WEIGHT = np.array([[1, -2, 0.5], [0.25, 1, -1]], np.float32)
LINEAR = X @ WEIGHT.T + np.float32([2, 0.5])
FRAMES = [
    "File /env/site-packages/torch/nn/conv.py, line 5, in forward, \n return F.conv2d(",
    "File /src/net.py, line 12, in block, \n y = self.conv(x)",
]


def described(**fields):
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2, 3]} | fields


def write(data, folder="dump/step0/rank0", **others):
    folder = Path(folder)
    (folder / "dump_tensor_data").mkdir(parents=True, exist_ok=True)
    for name, content in {"dump": {"task": "tensor", "data": data}, **others}.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    return folder


def one_output(**fields):
    return write({"Torch.f.0.forward": {"output": [described(**fields)]}}) / "dump_tensor_data"


def test_a_tensor_mode_dump_that_msprobe_wrote():
    pytest.importorskip("torch")
    dump = adump.open(REAL / "tensor")
    module, linear = dump.ops[:2]
    assert (module.type, module.module, module.parent) == ("Module.Linear", "fc", None)
    assert (linear.name, linear.type) == ("Functional.linear.0.forward", "Functional.linear")
    assert (linear.module, linear.parent) == ("fc", 0)
    assert linear.call_site.code == "return torch.nn.functional.relu(self.fc(x))"
    assert [t.name for t in module.inputs] == ["", "bias", "weight"]
    np.testing.assert_array_equal(module.inputs[2], WEIGHT, strict=True)
    np.testing.assert_array_equal(linear.outputs[0], LINEAR, strict=True)
    gradients = dump.op("Module.fc.Linear.parameters_grad.0").outputs
    np.testing.assert_array_equal(gradients[1], (LINEAR > 0).T @ X)
    divide = dump.op("Torch.div.0.forward")
    assert (divide.attrs, divide.outputs[0].dtype_name) == ({"other": 0.0}, "bfloat16")
    np.testing.assert_array_equal(divide.outputs[0][1].astype(float), [-np.inf, np.nan])
    assert find_damage(dump) == []


def test_an_md5_mode_dump_that_msprobe_wrote():
    (output,) = adump.open(REAL / "md5").op("Functional.linear.0.forward").outputs
    assert output.digest == f"crc32:{zlib.crc32(LINEAR.tobytes()):08x}"
    assert not output.has_data
    assert (output.statistics().min, output.statistics().max) == (LINEAR.min(), LINEAR.max())


def test_listing_needs_no_torch_and_reading_says_that_it_does(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (output,) = adump.open(REAL / "tensor").ops[0].outputs
    with pytest.raises(AdumpError, match=r"install adump\[torch\]"):
        output.numpy()


def test_steps_and_ranks():
    expected = [(rank, step) for rank in (2, 10) for step in (2, 10)]
    for rank, step in expected:
        calls = {"Torch.f.0.forward": {}, "Module.a.A.forward.0": {}}
        tree = {"Torch.f.0.forward": "Module.a.A.forward.0"}
        write(calls, f"dump/step{step}/rank{rank}", construct=tree)
    ops = adump.open("dump").ops
    assert [(op.rank, op.step, op.parent) for op in ops[1::2]] == [
        (*place, 2 * at) for at, place in enumerate(expected)
    ]
    assert adump.open("dump/step10/rank2/dump.json").ops[0].step == 10


@pytest.mark.parametrize(
    "stack", [{"Torch.f.0.forward": FRAMES}, {"0": [["other", "Torch.f.0.forward"], FRAMES]}]
)
def test_both_stack_dialects_give_the_users_frame(stack):
    ops = adump.open(write({"Torch.f.0.forward": {}, "Torch.f.0.backward": {}}, stack=stack)).ops
    assert {op.call_site for op in ops} == {
        CallSite("/src/net.py", 12, "block", "y = self.conv(x)")
    }
    assert [op.type for op in ops] == ["Torch.f", "Torch.f.backward"]


def test_the_module_tree_skips_unrecorded_modules_and_survives_a_cycle():
    outer, inner = "Cell.net.Net.forward.0", "Cell.net.layers.0.Dense.forward.0"
    tree = {"Mint.f.0.forward": [inner, 0], inner: outer, outer: "Mint.f.0.forward"}
    ops = adump.open(write({"Mint.f.0.forward": {}, outer: {}}, construct=tree)).ops
    assert [(op.type, op.parent, op.module) for op in ops] == [
        ("Cell.Net", None, "net"),
        ("Mint.f", 0, "net.layers.0"),
    ]


def test_nested_and_null_values():
    record = {
        "input_args": [[described(), None, described()], {"type": "int", "value": 2}],
        "input_kwargs": {"mask": described(dtype="Bool", Max=True, Min=False, Mean=None)},
        "output": [{"loss": described(Max="inf", Min=-1.0)}, {"type": "bool", "value": False}],
    }
    (op,) = adump.open(write({"Torch.f.0.forward": record})).ops
    first, second, mask = (TensorRef(adump.TensorType.INPUT, index) for index in range(3))
    assert op.arguments == {"0": [first, None, second], "1": 2, "mask": mask}
    assert op.inputs[2].statistics() == Statistics(0, 1, None, None, 0, 0, 0)
    assert op.outputs[0].statistics() == Statistics(-1, math.inf, None, None, 0, None, 0)
    assert op.additional_info == {"returned": "False"}


def test_a_returned_boolean_is_kept_among_the_arguments():
    record = {"input_args": [], "output": [{"type": "bool", "value": True}]}
    (op,) = adump.open(write({"Tensor.__bool__.0.forward": record})).ops
    assert (op.attrs, op.outputs) == ({"returned": True}, ())


@pytest.mark.parametrize("dtype", ["Float32", "BFloat16"])
def test_mindspore_saves_npy_and_widens_bfloat16(dtype):
    np.save(one_output(dtype=dtype, data_name="a.npy") / "a.npy", X)
    values = adump.open("dump").ops[0].outputs[0].numpy()
    assert (values.dtype.name, values.tolist()) == (dtype.lower(), X.tolist())


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.parametrize("name", ["a.pt", "a.npy"])
def test_a_pickle_is_never_run(name):
    path = one_output(data_name=name) / name
    if name == "a.pt":
        pytest.importorskip("torch").save(Trap(), path)
    else:
        np.save(path, np.array([Trap()]))
    with pytest.raises(AdumpError, match=name):
        adump.open("dump").ops[0].outputs[0].numpy()
    assert not Path("ran").exists()


@pytest.mark.parametrize("way", ["absolute", "dots", "link", "linked folder"])
def test_no_name_leads_out_of_the_folder(way):
    outside = Path("outside/a.npy").absolute()
    outside.parent.mkdir()
    np.save(outside, X)
    names = {"absolute": str(outside), "dots": "../../../../outside/a.npy"}
    folder = one_output(data_name=names.get(way, "a.npy"))
    if way == "link":
        (folder / "a.npy").symlink_to(outside)
    if way == "linked folder":
        folder.rmdir()
        folder.symlink_to(outside.parent)
    (op,) = adump.open("dump").ops
    assert not op.outputs[0].has_data
    assert "is not in" in op.damage


def test_a_file_that_contradicts_its_record_is_damage():
    np.save(one_output(data_name="a.npy") / "a.npy", X.T)
    (damage,) = find_damage(adump.open("dump"))
    assert "holds float32 [3, 2], but dump.json says float32 [2, 3]" in damage


def test_bad_files_and_records_are_reported_and_the_rest_are_read():
    deep = json.loads("[" * 70 + "]" * 70)
    bad = {"a": 3, "b": {"output": [described(shape=[-1])]}, "c": {"output": deep}}
    (write(bad | {"good": {"output": [described()]}}) / "stack.json").write_text("{")
    (write({}, "dump/step1/rank0") / "dump.json").write_text('{"data": {"cut')
    dump = adump.open("dump")
    assert [bool(op.damage) for op in dump.ops] == [True, True, True, False]
    assert [Path(problem.split()[0]).name for problem in dump.problems] == [
        "stack.json",
        "dump.json",
    ]


def test_json_as_windows_saves_it():
    shutil.copytree(REAL / "md5", "dump")
    for path in Path("dump").rglob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=path.stem != "dump")
        path.write_bytes(f"\ufeff\n{text}\n\n".replace("\n", "\r\n").encode())
    ours, original = adump.open("dump"), adump.open(REAL / "md5")
    assert ours.to_frame().equals(original.to_frame())
    assert [op.call_site for op in ours.ops] == [op.call_site for op in original.ops]


def verdicts(actual, expected):
    return [str(op.verdict) for op in adump.diff(actual, expected).ops]


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ("0x00000000000000a1", "0x00000000000000a1", "match"),
        ("0x00000000000000a1", "0x00000000000000a2", "fault"),
        ("0x0000000000000000", "0x0000000000000000", "unchecked"),  # as ones and twos both give
        ("0x000000a1", "000000a100", "unchecked"),  # against a CRC
        (0.5, 0.25, "fault"),
    ],
)
def test_xor_mode(ours, theirs, verdict):
    for folder, md5 in (("a", ours), ("b", theirs)):
        write({"Torch.f.0.forward": {"output": [described(md5=md5)]}}, folder)
    assert verdicts("a", "b") == [verdict]
    assert any("XOR" in note for note in adump.diff("a", "b").notes) == (verdict == "match")


@pytest.mark.parametrize(
    ("fields", "damaged"),
    [({"Max": None}, False), ({"Max": 1.0}, True), ({"dtype": "torch.float8_e5m2"}, True)],
)
@pytest.mark.parametrize("file", ["a.pt", "a.npy"])
def test_a_fractal_nz_tensor_has_no_file_by_design(file, fields, damaged):
    one_output(data_name=file, **fields)
    (op,) = adump.open("dump").ops
    assert (bool(op.damage), op.outputs[0].has_data) == (damaged, False)


@pytest.mark.parametrize("with_functions", [False, True])
@pytest.mark.parametrize(("conv", "relu"), [(2, 2), (1, 2)])
def test_an_in_place_module_is_not_changed_source_data(with_functions, conv, relu):
    def call(before, after):
        return {"input_args": [before], "output": [after]}

    first, inner, outer = (f"Module.{name}.forward.0" for name in ("c.Conv", "s.0.ReLU", "s.Seq"))
    for folder, highs in (("a", (conv, relu)), ("b", (1, 1))):
        x, y, z = (
            described(Max=9, Min=-9),
            described(Max=highs[0], Min=-1),
            described(Max=highs[1], Min=0),
        )
        function = {"Torch.relu_.0.forward": call(y, z)} if with_functions else {}
        calls = {
            first: call(x, y),
            **function,
            inner: call(z, z),
            outer: call(z, described(Max=highs[1])),
        }
        write(calls, folder, construct={"Torch.relu_.0.forward": inner, inner: outer})
    result = adump.diff("a", "b")
    culprit = first if conv == 2 else "Torch.relu_.0.forward" if with_functions else inner
    assert [op.name for op in result.faults] == [culprit]
    assert not any("source data" in text for op in result.ops for text in (op.reason, *op.notes))


def test_sorted_keys_are_reported_since_they_lose_the_order_of_the_calls():
    path = write({"Torch.g.0.forward": {}, "Torch.f.0.forward": {}}) / "dump.json"
    assert not adump.open("dump").problems
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert "keys sorted" in adump.open("dump").problems[0]
