"""Compiled models under capture: false alarms, what is checked, and whether the results change.

    python -m benchmarks.compiled [PATTERN] [--keep FOLDER]

It needs a C++ compiler, and downloads distilgpt2 from Hugging Face. ResNet-18 has random weights.
"""

import argparse
import contextlib
import itertools
import re
import time
from pathlib import Path

import torch
from torch._inductor import config

import adump
from benchmarks.harness import figure, scratch


def distilgpt2(dtype):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype)
    ids = torch.randint(50_000, (1, 32))
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def resnet18(dtype):
    import transformers

    sizes = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10
    )
    model = transformers.ResNetForImageClassification(sizes).to(dtype)
    return model, {"pixel_values": torch.randn(4, 3, 64, 64).to(dtype), "labels": torch.arange(4)}


def run(build, dtype, training, capture):
    """The logits, the gradients and the random state."""
    torch.manual_seed(0)
    model, inputs = build(dtype)
    compiled = torch.compile(model.train(training))
    with capture(), torch.set_grad_enabled(training):
        output = compiled(**inputs)
        if training:
            output.loss.backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [output.logits, *gradients, *model.buffers(), torch.get_rng_state()]


class Injected(torch.nn.Module):
    """Both operators that Inductor can spoil, each fused with others."""

    def __init__(self):
        super().__init__()
        self.up, self.act = torch.nn.Linear(16, 35), torch.nn.ReLU()
        self.norm, self.down = torch.nn.LayerNorm(35), torch.nn.Linear(35, 8)

    def forward(self, x):
        return (self.down(self.norm(self.act(self.up(x)))).abs().log1p() * 3).sum(-1)


def injected_faults(path):
    """Inductor's own, each in a training step. One that stops the compiler leaves no kernel."""
    for operator, bug, dtype in (
        ("relu", "accuracy", "float32"),
        ("relu", "accuracy", "bfloat16"),
        ("log1p", "accuracy", "float32"),
        ("log1p", "accuracy", "bfloat16"),
        ("relu", "runtime_error", "float32"),
    ):
        torch.manual_seed(0)
        torch.compiler.reset()
        model, x = Injected().to(getattr(torch, dtype)), torch.randn(6, 16)
        with (
            config.patch({f"cpp.inject_{operator}_bug_TESTING_ONLY": bug}),
            adump.capture(path, torch=True, overwrite=True),
            contextlib.suppress(RuntimeError),
        ):
            torch.compile(model)(x.to(model.up.weight.dtype)).sum().backward()
        faults = [op for op in adump.diff(path).faults if op.type != "inductor.graph"]
        said = [op.diagnosis.text if op.diagnosis else op.type for op in faults]
        traced = bool(said) and all(operator in text for text in said)  # backward may redo it
        figure(f"injected {bug} in {operator}, {dtype}: traced", traced, at_least=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    cases = itertools.product((False, True), (resnet18, distilgpt2), ("float32", "bfloat16"))
    with scratch() as folder:
        if re.search(options.pattern, "injected"):
            injected_faults((options.keep or folder) / "injected.h5")
        for training, build, dtype in cases:
            name = f"{build.__name__} {dtype} {'training' if training else 'inference'}"
            if not re.search(options.pattern, name):
                continue
            path = (options.keep or folder) / f"{name.replace(' ', '-')}.h5"
            results = []
            for capture in (
                lambda path=path: adump.capture(path, torch=True, overwrite=True),
                contextlib.nullcontext,
            ):
                torch.compiler.reset()
                results.append(run(build, getattr(torch, dtype), training, capture))
            changed = sum(not torch.equal(*pair) for pair in zip(*results, strict=True))
            figure(f"{name}: results that capture changed", changed, at_most=0)
            start, result = time.perf_counter(), adump.diff(path)
            generated = [op for op in result.ops if op.type.startswith("inductor.")]
            checked = sum(op.verdict == "match" for op in generated)
            figure(f"{name}: false alarms", len(result.faults), at_most=0)
            figure(f"{name}: checked, of {len(generated)} graphs and kernels", checked)
            figure(f"{name}: diff", time.perf_counter() - start, "s")


if __name__ == "__main__":
    main()
