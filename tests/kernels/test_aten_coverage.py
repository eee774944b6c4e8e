"""Composite operators, second opinions, several right answers, and forged arguments."""

import gc

import pytest
import torch
from torch import linalg
from torch.nn import functional

import adump
from adump.kernels.references.aten.calls import AtenCall
from adump.kernels.registry import References
from tests.support.forging import assert_judges, judged, verdicts
from tests.support.torch_faults import Fault, Planted

aten, R, NAN = torch.ops.aten, torch.randn, torch.nan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def called(name, *args, **kwargs):
    """An operator's type, its arguments by name, and what the CPU returns."""
    packet, _, overload = name.partition(".")
    function = getattr(getattr(aten, packet), overload or "default")
    names = [argument.name for argument in function._schema.arguments]
    return str(function), dict(zip(names, args, strict=False)) | kwargs, function(*args, **kwargs)


def lstm_arguments():
    weights = [R(16, 3), R(16, 4), R(16), R(16)]
    return R(5, 2, 3), [R(1, 2, 4), R(1, 2, 4)], weights, True, 1, 0.0, False, False, False


WHOLE = {
    "matmul": lambda: (R(2, 3, 4), R(4, 5)),
    "linear": lambda: (R(2, 3, 4).bfloat16(), R(5, 4).bfloat16(), R(5).bfloat16()),
    "softmax.int": lambda: (R(3, 8), 1),
    "lstm.input": lstm_arguments,
    "kl_div": lambda: (R(3, 4), torch.rand(3, 4)),
    "adaptive_avg_pool2d": lambda: (R(1, 2, 6, 6), [1, 1]),
    "one_hot": lambda: (torch.tensor([0, 2]), 4),
    "argsort": lambda: (R(6),),
    "cdist": lambda: (R(3, 4), R(5, 4)),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_composite_operator_is_judged_whole(name):
    assert_judges(*called(name, *WHOLE[name]()), spoil=[0])


def test_a_whole_matmul_has_the_bound_of_mm():
    a, b, bounds = R(8, 512), R(512, 8), []
    for name in ("mm", "matmul"):
        judged(*called(name, a, b))
        with adump.open("run.h5") as dump:
            bounds.append(References().find(dump.ops[0]).expect(dump.ops[0])[0].bound.numpy())
    assert (bounds[0] == bounds[1]).all()


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("one_hot.default", {"self": torch.tensor([0]), "num_classes": 10**12}, "far more"),
        ("to_sparse.default", {"self": R(2)}, "made of aten._to_sparse"),
        ("dropout.default", {"input": R(2), "p": 0.5, "train": True}, "random"),
        ("fbgemm_pack_quantized_matrix.default", {"input": R(2)}, "not among"),
        ("reshape.default", {"self": R(2), "shape": [2]}, "computes nothing"),
    ],
)
def test_a_composite_operator_runs_only_listed_ones(name, arguments, reason):
    found = judged(f"aten.{name}", arguments, R(2))
    assert (found.verdict, reason in found.reason) == ("unchecked", True)


SCORES, LARGE = torch.tensor([[0.5, NAN, 0.25]]), torch.tensor([-800.0, 1], dtype=torch.float64)


@pytest.mark.parametrize(
    "run",
    [
        lambda: functional.multi_margin_loss(SCORES, torch.tensor([0])),
        lambda: aten.soft_margin_loss_backward(LARGE.sign(), LARGE, LARGE.sign().abs(), 0),
    ],
)
def test_a_fault_that_float64_shares_is_found(run):
    (fault,) = [op for op in verdicts(run) if op.verdict == "fault"]
    assert "decomposition" in " ".join(fault.results[0].comparison.notes)


def test_a_wrong_decomposition_is_no_witness():
    padded = called("multilabel_margin_loss_forward", R(1, 3) / 9, torch.tensor([[0, -1, 0]]), 1)
    assert judged(*padded).verdict == "match"


@pytest.mark.parametrize(("row", "verdict"), [(NAN, "match"), (0.0, "fault")])
def test_attention_must_pass_on_a_nan(row, verdict):
    """PyTorch's kernel gives either, by the width of the CPU's vectors, so the test sets both."""
    q, k, v = R(3, 1, 2, 6, 8).double()
    op_type, arguments, results = called("_scaled_dot_product_flash_attention_for_cpu", q, k, v)
    q[0, 1, 4] = NAN
    for result in results:
        result[0, 1, 4] = row
    assert judged(op_type, arguments, results).verdict == verdict


def test_following_the_decomposition_is_unchecked():
    given = {"self": SCORES, "target": torch.tensor([0])}
    found = judged("aten.multi_margin_loss.default", given, torch.tensor(NAN))
    assert (found.verdict, "follows the decomposition" in found.reason) == ("unchecked", True)


def definite():
    return (a := R(2, 5, 5)) @ a.mT + torch.eye(5)


def indefinite():
    return ((a := R(2, 5, 5)) + a.mT) * (1 - torch.eye(5))


LINEAR_ALGEBRA = {
    "linalg_qr": lambda: (R(2, 5, 3),),
    "geqrf": lambda: (R(5, 3, dtype=torch.complex64),),
    "_linalg_svd": lambda: (R(2, 3, 5),),
    "_linalg_eigh": lambda: (definite(),),
    "linalg_eig": lambda: (R(4, 4),),
    "linalg_cholesky_ex": lambda: (definite(),),
    "linalg_lu": lambda: (R(5, 4),),
    "linalg_lu_factor_ex": lambda: (R(2, 4, 5),),
    "linalg_ldl_factor_ex": lambda: (indefinite(),),
    "linalg_ldl_solve": lambda: (*linalg.ldl_factor(indefinite()), R(2, 5, 2)),
    "linalg_lu_solve": lambda: (*linalg.lu_factor(R(4, 4)), R(4, 2)),
    "_linalg_solve_ex": lambda: (R(2, 4, 4), R(2, 4)),
    "linalg_inv_ex": lambda: (R(4, 4),),
    "cholesky_solve": lambda: (R(2, 5, 2), linalg.cholesky(definite())),
    "cholesky_inverse": lambda: (linalg.cholesky(definite()),),
    "triangular_solve": lambda: (R(2, 5, 2), definite()),
    "_linalg_det": lambda: (R(4, 4),),
    "_linalg_slogdet": lambda: (R(4, 4),),
    "linalg_lstsq": lambda: (R(6, 3), R(6, 2)),
    "linalg_pinv.atol_rtol_tensor": lambda: (R(3, 5),),
    "linalg_householder_product": lambda: tuple(torch.geqrf(R(5, 3))),
}


@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_linear_algebra(name):
    op_type, arguments, results = called(name, *LINEAR_ALGEBRA[name]())
    results = results if isinstance(results, tuple) else (results,)
    rounded = [at for at, t in enumerate(results) if t.dtype.is_signed and t.numel()]
    assert_judges(op_type, arguments, results, [at for at in rounded if results[at].any()])


def test_a_factorisation_may_choose_its_signs_but_not_its_order():
    op_type, given, (u, s, vh) = called("_linalg_svd", R(4, 4))
    assert judged(op_type, given, (-u, s, -vh)).verdict == "match"
    assert judged(op_type, given, (u.flip(1), s.flip(0), vh.flip(0))).verdict == "fault"
    op_type, given, (values, vectors) = called("linalg_eig", R(4, 4))
    assert judged(op_type, given, (values.flip(0), vectors.flip(1) * 1j)).verdict == "match"
    assert judged(op_type, given, (values[[0] * 4], vectors[:, [0] * 4])).verdict == "fault"


T = torch.tensor
VALUES = T([3.0, 1, 3, 1, 2])


@pytest.mark.parametrize(
    ("name", "given", "right", "wrong"),
    [
        ("mode", {}, (T(3.0), T(0)), (T(3.0), T(1))),
        ("mode", {}, (T(1.0), T(1)), (T(2.0), T(4))),
        ("cummax", {"dim": 0}, (T([3.0] * 5), T([0] * 5)), (T([3.0] * 5), T([2] * 5))),
        (
            "_unique2",
            {"sorted": False, "return_inverse": True, "return_counts": True},
            (T([3.0, 1, 2]), T([0, 1, 0, 1, 2]), T([2, 2, 1])),
            (T([3.0, 1, 2]), T([2, 0, 2, 0, 1]), T([2, 2, 1])),
        ),
    ],
)
def test_several_right_answers(name, given, right, wrong):
    for results, verdict in ((right, "match"), (wrong, "fault")):
        assert judged(f"aten.{name}.default", {"self": VALUES} | given, results).verdict == verdict


def test_what_pytorch_leaves_open_is_unchecked():
    given = {"self": torch.zeros(2), "index": T([0, 0]), "source": T([1.0, 2])}
    assert judged("aten.put.default", given, T([1.0, 0])).verdict == "unchecked"
    assert judged("aten.put.default", given, T([1.0, 2])).verdict == "fault"
    cast = {"self": T([NAN, 1]), "dtype": "torch.int32"}
    assert judged("aten._to_copy.default", cast, T([5, 1]).int()).verdict == "unchecked"
    bins = {"self": T([0.0, 0.5, 1]), "bins": 2}
    assert judged("aten.histc.default", bins, T([2.0, 1])).verdict == "unchecked"
    assert judged("aten.histc.default", bins, T([3.0, 0])).verdict == "fault"


def bags(mode):
    table, weights = R(6, 4, requires_grad=True), R(5, requires_grad=True)
    options = {"per_sample_weights": weights} if mode == "sum" else {}
    return functional.embedding_bag(
        T([1, 2, 2, 0, 5]), table, T([0, 3, 3]), mode=mode, padding_idx=0, **options
    )


def ctc():
    scores = R(8, 2, 4).log_softmax(-1).requires_grad_()
    return functional.ctc_loss(scores, T([[1, 2], [3, 3]]), [8, 7], [2, 2])


def lstm(bias):
    return torch.nn.LSTM(3, 4, bias=bias, bidirectional=True, batch_first=True)(R(2, 3, 3))[0]


@pytest.mark.parametrize(
    ("name", "forward"),
    [
        ("_embedding_bag", lambda: bags("sum")),
        ("_embedding_bag", lambda: bags("mean")),
        ("_embedding_bag", lambda: bags("max")),
        ("_ctc_loss", ctc),
        ("mkldnn_rnn_layer", lambda: lstm(True)),
        ("mkldnn_rnn_layer", lambda: lstm(False)),
    ],
)
def test_an_operator_and_its_backward(name, forward):
    def run():
        (result := forward()).backward(R(result.shape))

    def scaled(real, *args, **kwargs):
        with torch.enable_grad():  # or the LSTM keeps no workspace
            found = real(*args, **kwargs)
        return (found[0] * 1.01, *found[1:]) if isinstance(found, tuple) else found * 1.01

    types = (f"aten.{name}.default", f"aten.{name}_backward.default")
    found = {(op.type, op.verdict, op.reason) for op in verdicts(run) if name in op.type}
    assert {verdict for _, verdict, _ in found} == {"match"}, found
    with Planted(Fault(types[0], scaled)), Planted(Fault(types[1], scaled)):
        assert {op.type for op in verdicts(run) if op.verdict == "fault"} >= set(types)


FAR = T([10**9, 10**9])


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("_embedding_bag", {"weight": R(2, 2), "indices": FAR, "offsets": T([0])}),
        ("_embedding_bag", {"weight": R(2, 2), "indices": T([0]), "offsets": -FAR}),
        (
            "_ctc_loss",
            {"log_probs": R(4, 1, 3), "targets": FAR, "input_lengths": [4], "target_lengths": [2]},
        ),
        ("linalg_lu_solve", {"LU": R(2, 2), "pivots": FAR.int(), "B": R(2, 2)}),
        ("segment_reduce", {"data": R(2), "reduce": "sum", "lengths": FAR, "unsafe": True}),
        ("histc", {"self": R(2), "bins": 10**12}),
        ("nonzero_static", {"self": R(2), "size": 10**12}),
        ("_pdist_backward", {"grad": R(3, 2), "self": R(0, 2), "p": 2.0, "pdist": R(3, 2)}),
        ("lu_unpack", {"LU_data": R(2, 2, 2), "LU_pivots": torch.ones(2, 0).int()}),
        ("bincount", {"self": FAR * 1000}),
        ("max_unpool2d", {"self": R(1, 1, 2), "indices": FAR.view(1, 1, 2), "output_size": [2, 2]}),
    ],
)
def test_forged_arguments_do_no_harm(name, given):
    assert judged(f"aten.{name}.default", given, R(2)).verdict != "match"


def test_addcdiv_may_lose_a_numerator_that_underflows():
    """As in Adam's step, for a gradient that has nearly vanished."""
    moment, root = torch.rand(64) * 1e-37, torch.full([64], 1e-8)
    assert_judges(*called("addcdiv", torch.zeros(64), moment, root, value=-1e-3))


def test_adding_an_epsilon_in_bfloat16_is_no_truncation():
    x = torch.cat([torch.logspace(-9, -6, 400), torch.rand(30_000) + 1]).bfloat16()
    assert judged(*called("add.Tensor", x, 1e-8)).verdict == "match"


def test_a_judged_call_is_freed_without_the_garbage_collector():
    """Its inputs and float64 results are large, and the collector may not run for many calls."""
    call = called("mm", R(3, 4), R(4, 5))
    gc.collect()
    gc.disable()
    try:
        assert judged(*call).verdict == "match"
        assert not [found for found in gc.get_objects() if type(found) is AtenCall]
    finally:
        gc.enable()
