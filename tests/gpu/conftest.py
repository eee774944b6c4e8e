"""The tests that need a CUDA GPU. `make test-gpu` runs them; they have never run on one.

With ADUMP_TEST_DEVICE=cpu, those that need no streams or graphs run on the CPU instead. That tries
the tests themselves, and says nothing about a GPU.
"""

import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def device(request):
    chosen = torch.device(os.environ.get("ADUMP_TEST_DEVICE", "cuda"))
    if chosen.type == "cuda" and not torch.cuda.device_count():
        pytest.skip("needs a CUDA GPU")
    # Other tests fork, which cannot be done once CUDA has started or Triton is set up.
    if any(Path(__file__).parent not in item.path.parents for item in request.session.items):
        pytest.skip("needs a process of its own: make test-gpu")
    if chosen.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    return chosen


@pytest.fixture(scope="session")
def cuda(device):
    if device.type != "cuda":
        pytest.skip("only CUDA has streams and graphs")
    return device
