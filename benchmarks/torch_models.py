"""Real models under PyTorch capture: false alarms, the share checked, and planted faults."""

import argparse
from collections import Counter

import torch
import transformers

import adump
from benchmarks.harness import figure, scratch
from tests.support.torch_faults import FAULTS, Planted

LANGUAGE_MODEL = "distilbert/distilgpt2"
IMAGE_MODEL = "microsoft/resnet-50"
# Each fault, and the module of distilgpt2 that it is planted in.
PLANTED = {
    "wrong epsilon": "transformer.h.0.ln_1",
    "erf for tanh": "transformer.h.2.mlp.act",
    "scale of 0.1%": "transformer.h.3.mlp.c_proj",
    "stale row": "transformer.h.4.attn.c_attn",
}


def language_model(dtype, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=dtype, **options
    )
    ids = torch.randint(50257, (1, 32), generator=torch.Generator().manual_seed(0))
    return model, {"input_ids": ids}, ids


def image_model(dtype):
    model = transformers.AutoModelForImageClassification.from_pretrained(IMAGE_MODEL, dtype=dtype)
    images = torch.randn(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    return model, {"pixel_values": images.to(dtype)}, torch.tensor([3, 7])


def capture(path, model, inputs, labels=None):
    """Inference or, with labels, one training step."""
    torch.manual_seed(0)
    model.train(labels is not None)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with adump.capture(path, torch=True, overwrite=True), torch.set_grad_enabled(model.training):
        loss = model(**inputs, labels=labels).loss
        if model.training:
            loss.backward()
            optimizer.step()
    return path


def judge(title, path):
    with adump.open(path) as dump:
        computing = {op.index for op in dump.ops if op.context.get("computes", True)}
    verdicts = Counter(str(op.verdict) for op in adump.diff(path).ops if op.index in computing)
    checked = len(computing) - verdicts["unchecked"]
    figure(f"{title}: false alarms", checked - verdicts["match"], at_most=0)
    share = 100 * checked / len(computing)
    figure(f"{title}: checked, of {len(computing)} computing", share, "%", at_least=95)


def planted_faults(folder):
    # By default this model spells GELU out in eight operators, which leaves no kernel to get wrong.
    model, inputs, _ = language_model(torch.float32, activation_function="gelu_pytorch_tanh")
    golden = capture(folder / "golden.h5", model, inputs)
    named = Counter()
    for fault, module in PLANTED.items():
        with Planted(FAULTS[fault], model.get_submodule(module)):
            faulty = capture(folder / "faulty.h5", model, inputs)
        for way, dumps in {"from one dump": [faulty], "against golden": [faulty, golden]}.items():
            first = adump.diff(*dumps).first_fault
            named[way] += bool(first) and (first.type, first.module) == (FAULTS[fault].type, module)
    for way, count in named.items():
        figure(f"planted faults named with their module, {way}", count, at_least=len(PLANTED))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["distilgpt2", "resnet-50", "faults"])
    only = parser.parse_args().only
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with scratch() as folder:
        for name, load in {"distilgpt2": language_model, "resnet-50": image_model}.items():
            for dtype in (torch.float32, torch.bfloat16) if only in (None, name) else ():
                model, inputs, labels = load(dtype)
                title = f"{name} {str(dtype).removeprefix('torch.')}"
                judge(f"{title} inference", capture(folder / "run.h5", model, inputs))
                judge(f"{title} training", capture(folder / "run.h5", model, inputs, labels))
        if only in (None, "faults"):
            planted_faults(folder)


if __name__ == "__main__":
    main()
