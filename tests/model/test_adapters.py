"""One contract, for every adapter."""

import ml_dtypes
import numpy as np
import pytest
import torch

import adump
from adump.model import adapters

VALUES = np.arange(1, 13).reshape(3, 4) % 4


def numpy_array(name):
    return VALUES.astype(getattr(ml_dtypes, name, name))


def torch_tensor(name):
    return torch.tensor(VALUES).to(getattr(torch, name))


@pytest.fixture(params=[numpy_array, torch_tensor])
def make(request):
    return request.param


@pytest.mark.parametrize(
    "name", ["uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "float32", "complex64"]
)
@pytest.mark.parametrize(
    "part",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:, ::2],
        lambda x: x[:0],
        lambda x: x[1, 2, ...],
        lambda x: x[:1, 1],  # "contiguous", with a stride of 4
    ],
)
def test_values_and_description(make, name, part):
    tensor = part(make(name))
    assert adapters.is_tensor(tensor)
    assert adapters.adapter_for(tensor).describe(tensor)[:2] == (name, part(VALUES).shape)
    array = adapters.to_numpy(tensor)
    assert (array.dtype.name, array.shape) == (name, part(VALUES).shape)
    assert np.array_equal(array.astype(complex), part(VALUES))


def test_overlap_and_held_bytes(make):
    tensor = make("float32")
    assert adapters.overlaps(tensor, tensor[1])
    assert not adapters.overlaps(tensor[0], tensor[1])
    assert not adapters.overlaps(tensor, make("float32"))
    assert adapters.adapter_for(tensor).held_bytes(tensor[0]) == 48


def test_fill_writes_only_the_view(make):
    tensor = make("float32")
    adapters.adapter_for(tensor).fill(tensor[:, 1], np.float32(9).tobytes())
    assert np.array_equal(adapters.to_numpy(tensor), np.where([0, 1, 0, 0], 9, VALUES))


def test_builder_and_compare_take_it(make):
    tensor = make("bfloat16")
    info = adump.OperatorInfoBuilder("Op", "op").tensor(tensor.T, adump.TensorType.INPUT).build()
    with adump.capture("run.h5") as recorder, recorder.op(info):
        pass
    with adump.open("run.h5") as dump:
        assert np.array_equal(dump.ops[0].inputs[0].numpy().astype(int), VALUES.T)
    assert adump.compare(tensor, numpy_array("bfloat16")).passed
    assert not adump.compare(tensor + tensor, numpy_array("bfloat16")).passed


def test_torch_lazy_conjugate_and_gradient():
    tensor = torch.tensor([1 + 2j], requires_grad=True)
    assert adapters.to_numpy(tensor.conj()).tolist() == [1 - 2j]
    assert adapters.to_numpy(tensor.conj().imag).tolist() == [-2]


def test_reading_leaves_a_torch_tensor_resizable():
    tensor = torch.ones(2)
    adapters.to_numpy(tensor)
    assert tensor.resize_(1000).shape == (1000,)


def test_torch_tensors_without_dense_values_are_refused():
    freed = torch.ones(100)
    freed.untyped_storage().resize_(0)
    causes = {"meta": freed.to("meta"), "layout": torch.eye(2).to_sparse(), "freed": freed}
    for cause, tensor in causes.items():
        with pytest.raises(adump.AdumpError, match=cause):
            adapters.to_numpy(tensor)
