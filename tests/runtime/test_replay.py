import re
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import adump
from adump import AdumpError, OperatorInfoBuilder, TensorType
from adump.kernels import linear_coefficients
from adump.runtime import ExecConfig, replay
from tests.support.graphs import boom, captured, double, plus, single

EXAMPLE = Path(__file__).parents[2] / "examples" / "channel_estimation.py"
X = np.arange(1.0, 7.0).reshape(2, 3)


def recorded(op_type, function, **options):
    return adump.record(op_type, name=op_type.lower(), **options)(function)


def outputs(path="out.h5"):
    with adump.open(path) as dump:
        return [op.results[0].numpy().tolist() for op in dump.ops]


def outcomes(report):
    return [entry.outcome for entry in report]


@pytest.fixture
def chain():
    """Square (which cubes), then Plus on that and the source, then Double."""
    with adump.capture("run.h5"):
        squared = recorded("Square", lambda x: x**3)(X)
        recorded("Double", double)(recorded("Plus", plus)(squared, X))
    Path("fix.py").write_text(
        "def square(x):\n    return x * x\n"
        "def plus(a, b):\n    return a + b\n"
        "def broken(x):\n    raise ValueError('still wrong')\n"
    )
    return "run.h5"


def test_new_outputs_flow_to_their_consumers_and_other_inputs_come_from_the_dump(chain):
    report = replay(chain, "out.h5", kernels={"Square": np.square, "Plus": plus, "Double": double})
    assert outcomes(report) == ["changed"] * 3
    assert outputs()[2] == (2 * (X * X + X)).tolist()
    assert [op.verdict for op in adump.diff("out.h5", chain).ops] == ["fault", *["inherited"] * 2]


def test_the_same_kernels_give_a_dump_that_diffs_clean(chain):
    report = replay(chain, "out.h5", kernels={"Square": lambda x: x**3, "Plus": plus})
    assert outcomes(report) == ["same", "same", "not replayed"]
    assert not report[2].stale
    assert adump.diff("out.h5", chain, strict=True).passed


def test_an_operator_without_a_kernel_stays_as_recorded_and_is_listed(chain, cli):
    done = cli("replay", chain, "-o", "out.h5", "--kernel", "Square=fix.py:square")
    assert done.code == 0
    assert "1 replayed (1 changed), 2 not replayed" in done.out
    assert re.search("2 +double +Double +not replayed +no kernel", done.out)
    assert "--kernel Plus=" in done.out
    assert outputs() == [(X * X).tolist(), *outputs(chain)[1:]]
    right = {"Square": np.square, "Plus": plus, "Double": double}
    assert adump.diff("out.h5", references=right, strict=True).passed


def test_only_the_chosen_operators_are_run_and_written(chain, cli):
    fixes = ["--kernel", "Square=fix.py:square", "--kernel", "Plus=fix.py:plus"]
    listed = cli("replay", chain, "-o", "out.h5", "--op", "plus", *fixes, "--json").json["ops"]
    assert [(op["index"], op["outcome"]) for op in listed] == [(1, "same")]
    assert outputs() == [(X**3 + X).tolist()]
    cli("replay", chain, "-o", "out.h5", "--op", 1, "--op", "sq*", *fixes, "--overwrite")
    assert outputs()[1] == (X**2 + X).tolist()
    assert [entry.index for entry in replay(chain, "range.h5", ops="1-2")] == [1, 2]


def test_a_users_reference_is_swapped_in_at_the_recorded_dtype(cli, chain):
    with adump.capture("half.h5"):
        recorded("Square", lambda x: x**3)(X.astype("f2"))
    options = ["--use-reference", 0, "--reference", "Square=fix.py:square"]
    assert cli("replay", "half.h5", "-o", "out.h5", *options).code == 0
    with adump.open("out.h5") as dump:
        assert dump.ops[0].outputs[0].dtype == "f2"
    assert outputs() == [(X * X).tolist()]


def test_a_kernel_that_raises_is_recorded_and_stops_its_consumers(chain, cli):
    fixes = ["--kernel", "Square=fix.py:broken", "--kernel", "Plus=fix.py:plus"]
    done = cli("replay", chain, "-o", "out.h5", *fixes)
    assert done.code == 1
    assert "still wrong" in done.out
    assert "op 0 failed before it" in done.out
    assert adump.diff("out.h5", chain).first_fault.verdict == "failed"


def test_a_fixed_kernel_is_tried_on_the_failing_inputs():
    captured(single(boom)).close()
    assert outcomes(replay("run.h5", "kept.h5")) == ["not replayed"]
    assert outcomes(replay("run.h5", "out.h5", kernels={"boom": double})) == ["changed"]
    assert outputs() == [[0, 2, 4]]
    with adump.open("kept.h5") as kept, adump.open("out.h5") as fixed:
        assert (kept.ops[0].status, fixed.ops[0].status) == ("failed", "ok")


def test_a_fix_is_tried_on_the_operator_that_a_run_ended_in():
    info = OperatorInfoBuilder("Square", "square").tensor(X, TensorType.INPUT).build()
    with adump.capture("live.h5") as recorder, recorder.op(info):
        Path("run.h5").write_bytes(Path("live.h5").read_bytes())
    square = {"Square": np.square}
    replay("run.h5", "all.h5", kernels=square)
    replay("run.h5", "out.h5", kernels=square, ops="square")
    assert outputs() == [(X * X).tolist()]
    assert adump.diff("out.h5", references=square).passed
    assert "the dump that it replays" in adump.diff("all.h5", references=square).problems[0]


def test_a_kernel_that_still_hangs_meets_the_recorded_timeout():
    released = threading.Event()
    hang = lambda x: released.wait()  # noqa: E731
    captured(single(hang, type="Hang"), config=ExecConfig(event_sync_timeout=20)).close()
    (entry,) = replay("run.h5", "out.h5", kernels={"Hang": hang})
    (given,) = replay("run.h5", "given.h5", kernels={"Hang": hang}, timeout=30)
    released.set()
    assert (entry.outcome, "507047" in entry.error) == ("failed", True)
    assert "30 ms" in given.error


@pytest.mark.parametrize("view", [np.transpose, np.ravel, lambda a: np.broadcast_to(a, (4, 2, 3))])
def test_a_result_flows_through_a_view(view):
    with adump.capture("run.h5"):
        recorded("Double", double)(view(recorded("Square", lambda x: x**3)(X)))
    replay("run.h5", "out.h5", kernels={"Square": np.square, "Double": double})
    assert outputs()[1] == (2 * view(X * X)).tolist()


def test_a_result_written_in_place_flows_on():
    def grow(x, by):
        x += by

    with adump.capture("run.h5"):
        recorded("Grow", grow)(x := X.copy(), 5)
        recorded("Double", double)(x)
    replay("run.h5", "out.h5", kernels={"Grow": lambda x, by: grow(x, -by), "Double": double})
    assert outputs() == [(X - 5).tolist(), (2 * (X - 5)).tolist()]


@pytest.mark.parametrize(
    "kernel",
    [
        lambda a, result, scratch: np.copyto(result, a * a + scratch[0]),
        lambda a, out=None: np.copyto(out, a * a) or 0,
        lambda a: a * a,
    ],
)
def test_a_kernel_may_fill_declared_outputs_or_return_them(kernel):
    builder = OperatorInfoBuilder("Square", "square").tensor(X, TensorType.INPUT)
    builder.tensor(np.ones((2, 3)), TensorType.OUTPUT).tensor(np.ones(4), TensorType.WORKSPACE)
    with adump.capture("run.h5") as recorder, recorder.op(builder.build()):
        pass
    assert outcomes(replay("run.h5", "out.h5", kernels={"Square": kernel})) == ["changed"]
    assert outputs() == [(X * X).tolist()]


def test_a_kernel_with_too_few_outputs_fails(chain):
    (entry,) = replay(chain, "out.h5", ops=0, kernels={"Square": lambda x: None})
    assert (entry.outcome, "100022" in entry.error) == ("failed", True)


def test_recorded_edges_decide_between_equal_digests():
    graph = single(np.zeros_like, type="A")
    graph.add("other", np.zeros_like, "x", type="B", priority=1)
    graph.add("sum", plus, ["y", graph.input("bias")], priority=2)
    captured(graph, {"x": X, "bias": np.zeros_like(X)}).close()
    report = replay("run.h5", "out.h5", kernels={"A": double, "B": np.exp, "plus": plus})
    assert (outputs()[2], report[2].notes) == ((2 * X).tolist(), ())


def test_without_edges_the_newest_equal_digest_is_taken_and_the_doubt_is_told():
    with adump.capture("run.h5"):
        for op_type in "AB":
            zeros = recorded(op_type, lambda x: x * 0)(X)
        recorded("Double", double)(zeros.copy())
    report = replay("run.h5", "out.h5", kernels={"B": np.square, "Double": double})
    assert outputs()[2] == (2 * X * X).tolist()
    assert report[2].notes == ("input 0 was taken from op 1, but op 0's result had the same bytes",)


def test_a_number_flows_as_the_python_number_that_it_was():
    graph = single(lambda x: 1.0, type="Gain")
    graph.add("scaled", plus, ["x", "y"], priority=0)
    captured(graph, {"x": X.astype("f4")}).close()
    replay("run.h5", "out.h5", kernels={"Gain": lambda x: 3.0, "plus": plus})
    with adump.open("out.h5") as dump:
        assert dump.ops[1].outputs[0].dtype == "f4"
    assert outputs()[1] == (X + 3).tolist()


def test_a_branch_that_the_switch_no_longer_takes_is_not_replayed():
    graph = single(lambda x: True, type="Test")
    graph.switch("switch", "y", ["yes", []], priority=0)
    graph.add("yes", double, "x", priority=0)
    graph.add("more", double, "yes", priority=0)
    captured(graph).close()
    report = replay("run.h5", "out.h5", kernels={"Test": lambda x: False, "double": double})
    assert outcomes(report) == ["changed", "changed", "not replayed", "not replayed"]
    assert (report[3].detail, report[3].stale) == ("op 1 now takes another branch", True)


@pytest.mark.parametrize(("fixed", "inner"), [("Outer", "unchecked"), ("Square", "match")])
def test_either_an_outer_or_an_inner_operator_can_be_replaced(fixed, inner):
    square = recorded("Square", lambda x: x**3)
    graph = single(lambda x: square(x), type="Outer")
    graph.add("z", double, "y", priority=0)
    captured(graph, {"x": X}).close()
    replay("run.h5", "out.h5", kernels={fixed: np.square, "double": double})
    with adump.open("out.h5") as dump:
        assert dump.ops[2].outputs[0].numpy().tolist() == (2 * X * X).tolist()
    assert adump.diff("out.h5", references={"Square": np.square}).ops[1].verdict == inner


def test_interpolation_has_a_kernel_of_adumps_own():
    x, coefficient = np.ones((1, 2, 4), "c8"), linear_coefficients([2, 11])
    with adump.capture("run.h5"):
        kernel = recorded("InterpByCoeffOperation", lambda x, c: 0 * c @ x)
        kernel(x, coefficient)
        kernel(x.astype("c16"), coefficient)
    assert outcomes(replay("run.h5", "out.h5")) == ["changed", "not replayed"]
    assert np.allclose(outputs()[0], 1)


def test_a_torch_kernel_gets_torch_tensors():
    torch = pytest.importorskip("torch")
    with adump.capture("run.h5"):
        recorded("Square", lambda x: x**3)(torch.tensor([2, 3], dtype=torch.bfloat16))
    replay("run.h5", "out.h5", kernels={"Square": lambda x: torch.square(x)})
    assert outputs() == [[4, 9]]


def test_a_result_flows_past_a_recorded_view():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    with adump.capture("run.h5", torch=True):
        torch.neg(torch.exp(x).t())
    with adump.open("run.h5") as dump:
        kernels = {dump.ops[0].type: lambda x: x * x}
    replay("run.h5", "out.h5", kernels=kernels, use_reference=-1)
    with adump.open("out.h5") as dump:
        assert dump.ops[-1].outputs[0].numpy().tolist() == (-X * X).T.tolist()


def test_inputs_without_data_are_not_replayed():
    captured(single(), mode="statistics").close()
    (entry,) = replay("run.h5", "out.h5", kernels={"double": double})
    assert (entry.outcome, entry.detail) == ("not replayed", "the dump has no data for input 0")


def test_nothing_that_a_dump_names_is_imported(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text("open('ran', 'w').close()\nf = id\n")
    captured(single(type="planted:f")).close()
    done = cli("replay", "run.h5", "-o", "out.h5")
    assert "0 replayed" in done.out
    assert "planted" not in sys.modules
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            ["--kernel", "Sqare=fix.py:square"],
            "no operator of type 'Sqare'. Did you mean 'Square'?",
        ),
        (["--kernel", "Square=fix.py:cube"], "has no 'cube'"),
        (["--kernel", "Square"], "TYPE="),
        (["--use-reference", "square"], "--reference Square="),
        (["--op", 7], "no operator 7"),
        (["--op", "sqare"], "Did you mean 'square'?"),
        (["--timeout", 0], "timeout is 0"),
    ],
)
def test_a_bad_request_writes_nothing(chain, cli, options, words):
    done = cli("replay", chain, "-o", "out.h5", *options)
    assert done.code == 2
    assert words in " ".join(done.err.split())
    assert not Path("out.h5").exists()


def test_no_file_is_overwritten_unasked(chain):
    before = Path(chain).read_bytes()
    Path("out.h5").write_text("mine")
    with pytest.raises(AdumpError, match="exists"):
        replay(chain, "out.h5")
    with pytest.raises(AdumpError, match="also being read"):
        replay(chain, chain, overwrite=True)
    assert (Path("out.h5").read_text(), Path(chain).read_bytes()) == ("mine", before)


def test_the_channel_estimation_example(cli, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    example["main"](tmp_path)
    assert adump.diff("good.h5").passed
    for against in ([], ["good.h5"]):
        done = cli("diff", "faulty.h5", *against)
        assert (done.code, "interp4" in done.out) == (1, True)
        assert "batch row 4 is message 12" in " ".join(done.out.split())
        faults = adump.diff("faulty.h5", *against).faults
        assert [(op.name, op.step) for op in faults] == [("interp4", 1), ("interp4", 3)]
    options = ["--use-reference", "interp4", "--kernel", f"equalise={EXAMPLE}:equalise"]
    assert cli("replay", "faulty.h5", "-o", "fixed.h5", *options).code == 0
    names = ("good", "faulty", "replayed", "fixed")
    good, faulty, replayed, fixed = (example["symbol_error_rate"](f"{n}.h5") for n in names)
    assert good < 0.02
    assert faulty > 0.15  # six slots of thirty are lost
    assert replayed == fixed == pytest.approx(good, abs=1e-4)
    replay(
        "faulty.h5", "other.h5", use_reference="interp2", kernels={"equalise": example["equalise"]}
    )
    assert example["symbol_error_rate"]("other.h5") == pytest.approx(faulty, abs=1e-4)
    assert adump.diff("fixed.h5").passed
    assert adump.diff("fixed.h5", "good.h5").passed
