"""`@adump.record` under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import adump

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@adump.record("Square")
def square(x, shift=0.0):
    return x * x + shift


def captured(path, program, **options):
    with adump.capture(path / "run.h5", overwrite=True, **options):
        result = program()
    return adump.open(path / "run.h5"), result


def inputs_and_outputs(dump):
    return [(op.inputs[0].numpy().tolist(), op.outputs[0].numpy().tolist()) for op in dump.ops]


def squares(*arrays):
    return [(np.asarray(a).tolist(), np.square(a).tolist()) for a in arrays]


def scanned():
    return jax.lax.scan(lambda carry, row: (carry, square(row)), 0, X)[1]


@pytest.mark.parametrize(
    ("program", "calls"),
    [
        (lambda: square(jnp.asarray(X)), [X]),
        (lambda: [jax.jit(square)(X + at) for at in (0, 1)], [X, X + 1]),
        (lambda: jax.jit(lambda: square(X))(), [X]),
        (lambda: jax.vmap(square)(X), list(X)),
        (lambda: jax.jit(jax.vmap(square))(X), list(X)),
        (lambda: jax.grad(lambda x: square(x).sum())(X), [X]),
        (lambda: jax.jit(jax.grad(lambda x: square(x).sum()))(X), [X]),
        (scanned, list(X)),
        (lambda: jax.lax.cond(False, square, lambda x: square(-x), X), [-X]),
        (lambda: jax.lax.while_loop(lambda x: x < 9, square, np.float32(2)), [2.0, 4.0]),
    ],
)
def test_each_run_of_traced_code_is_recorded_with_its_values(tmp_path, program, calls):
    dump, result = captured(tmp_path, program)
    assert inputs_and_outputs(dump) == squares(*calls)
    assert {op.call_site.file for op in dump.ops} == {__file__}
    np.testing.assert_array_equal(result, program())


def test_code_that_was_compiled_before_is_recorded_and_afterwards_is_not(tmp_path):
    compiled = jax.jit(square)
    compiled(X)
    for _ in range(2):
        dump, _ = captured(tmp_path, lambda: compiled(X))
        assert inputs_and_outputs(dump) == squares(X)
        assert "callback" not in compiled.lower(X).as_text()


def test_a_wrong_pallas_kernel_is_a_fault(tmp_path):
    def body(x, result):
        result[...] = x[...] * 2

    @adump.record("Square")
    def launch(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(adump.record(body), out_shape=shape, interpret=True)(x)

    dump, _ = captured(tmp_path, lambda: jax.jit(launch)(X))
    result = adump.diff(dump, references={"Square": np.square})
    assert [fault.type for fault in result.faults] == ["Square"]
    assert "takes references" in dump.metadata["unrecorded"][0]


def in_pallas(helper):
    def body(x, result):
        result[...] = helper(x[...])

    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    return pallas.pallas_call(body, out_shape=shape, interpret=True)(X)


def exported(helper):
    return jax.export.export(helper)(X).call(X)


@pytest.mark.parametrize(("run", "where"), [(in_pallas, "Pallas"), (exported, "jax.export")])
def test_code_that_can_hold_no_callback_runs_and_is_listed(tmp_path, run, where):
    helper = jax.jit(square)
    dump, results = captured(tmp_path, lambda: [helper(X), run(helper), helper(X)])
    np.testing.assert_array_equal(results, [X * X] * 3)
    assert inputs_and_outputs(dump) == squares(X, X)
    assert where in dump.metadata["unrecorded"][0]


def test_code_that_was_compiled_ahead_of_the_capture_is_listed(tmp_path):
    def ahead(function):
        return jax.jit(function).lower(X).compile()

    early, unrelated = ahead(square), ahead(jnp.sin)
    dump, _ = captured(tmp_path, lambda: [ahead(square)(X), unrelated(X)])
    assert (len(dump.ops), dump.metadata.get("unrecorded")) == (1, None)
    dump, _ = captured(tmp_path, lambda: [square(X), early(X)])
    assert "ahead of time" in dump.metadata["unrecorded"][0]


def test_plain_arguments_keys_and_nested_results(tmp_path):
    @adump.record
    def noisy(key, x, *, times):
        return {"noise": jax.random.normal(key, (2,)), "parts": (x * times, 3)}

    key = jax.random.key(7)
    dump, _ = captured(tmp_path, lambda: jax.jit(lambda k, x: noisy(k, x, times=2))(key, X))
    (op,) = dump.ops
    assert op.attrs == {"times": 2}
    assert op.inputs[0].numpy().tolist() == [0, 7]
    assert [tensor.name for tensor in op.outputs] == ["noise", "parts", "parts"]
    np.testing.assert_array_equal(op.outputs[1].numpy(), 2 * X)


def test_a_function_that_the_filters_exclude_gets_no_callback(tmp_path):
    with pytest.warns(adump.AdumpWarning, match="excluded"):
        _, text = captured(tmp_path, lambda: jax.jit(square).lower(X).as_text(), types="Other")
    assert "callback" not in text


def test_each_array_is_copied_to_the_host_once(tmp_path, monkeypatch):
    x, copies, convert = jnp.asarray(X), [], np.asarray

    def counting(value, *args, **kwargs):
        copies.extend([value] if isinstance(value, jax.Array) else [])
        return convert(value, *args, **kwargs)

    monkeypatch.setattr(np, "asarray", counting)
    dump, _ = captured(tmp_path, lambda: square(x))
    assert len(copies) == 2
    assert dump.ops[0].inputs[0].device == "jax:cpu:0"


def test_a_donated_input_is_not_taken_for_a_changed_one(tmp_path):
    double = adump.record("Double")(jax.jit(lambda x: 2 * x, donate_argnums=0))
    dump, _ = captured(tmp_path, lambda: double(jnp.array(X)))
    assert dump.ops[0].inputs[0].after is None
    np.testing.assert_array_equal(dump.ops[0].inputs[0].numpy(), X)
