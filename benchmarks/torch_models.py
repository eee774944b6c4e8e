"""Real models under PyTorch capture: false alarms, the share checked, and planted faults."""

import argparse
from collections import Counter

import torch
import transformers

import adump
from benchmarks.harness import figure, scratch
from tests.support.torch_faults import FAULTS, Planted

LANGUAGE_MODEL = "distilbert/distilgpt2"
# Each model's class, its kind of input, and whether a training step is judged too.
MODELS = {
    LANGUAGE_MODEL: ("AutoModelForCausalLM", "text", True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", "text", False),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "text pair", False),
    "distilbert/distilbert-base-uncased": ("AutoModel", "text", False),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", "text", False),
    "microsoft/resnet-50": ("AutoModelForImageClassification", "small images", True),
    "google/vit-base-patch16-224": ("AutoModel", "image", False),
    "facebook/dinov2-small": ("AutoModel", "small images", False),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", "spectrogram", True),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", "waveform", False),
}
DTYPES = ("float32", "bfloat16", "float16")
# Each fault, and the module of distilgpt2 that it is planted in.
PLANTED = {
    "wrong epsilon": "transformer.h.0.ln_1",
    "erf for tanh": "transformer.h.2.mlp.act",
    "scale of 0.1%": "transformer.h.3.mlp.c_proj",
    "stale row": "transformer.h.4.attn.c_attn",
}


def load(name, dtype, **options):
    """A pretrained model, seeded inputs for it, and labels to train it on."""
    kind, given, _ = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(name, dtype=dtype, **options)
    torch.manual_seed(0)
    ids = torch.randint(1000, 30000, (2, 16))
    padding = torch.arange(16) < torch.tensor([[16], [11]])
    inputs = {
        "text": {"input_ids": ids, "attention_mask": padding.long()},
        "text pair": {"input_ids": ids, "decoder_input_ids": ids[:, :8]},
        "small images": {"pixel_values": torch.randn(2, 3, 98, 98).to(dtype)},
        "image": {"pixel_values": torch.randn(1, 3, 224, 224).to(dtype)},
        "spectrogram": {
            "input_features": torch.randn(1, 80, 3000).to(dtype) / 2,
            "decoder_input_ids": ids[:1],
        },
        "waveform": {"input_values": torch.randn(1, 8000).to(dtype)},
    }
    labels = {"small images": torch.tensor([3, 7]), "spectrogram": ids[:1]}
    return model, inputs[given], labels.get(given, ids)


def capture(path, model, inputs, labels=None):
    """Inference or, with labels, one training step."""
    torch.manual_seed(0)
    model.train(labels is not None)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with adump.capture(path, torch=True, overwrite=True), torch.set_grad_enabled(model.training):
        if model.training:
            model(**inputs, labels=labels).loss.backward()
            optimizer.step()
        else:
            model(**inputs)
    return path


def judge(title, path):
    with adump.open(path) as dump:
        wanted = {op.index for op in dump.ops if op.traits.computes and not op.traits.random}
    ops = [op for op in adump.diff(path).ops if op.index in wanted]
    verdicts = Counter(str(op.verdict) for op in ops)
    checked = len(ops) - verdicts["unchecked"]
    figure(f"{title}: alarms", checked - verdicts["match"], at_most=0)
    figure(f"{title}: checked, of {len(ops)}", 100 * checked / len(ops), "%", at_least=95)
    for op in {op.type: op for op in ops if op.verdict != "match"}.values():
        wrong = [r.comparison for r in op.results if not r.comparison.passed]
        print("   ", op.index, op.name, op.reason, *((c.reason, c.worst, c.notes) for c in wrong))


def planted_faults(folder):
    # By default this model spells GELU out in eight operators, which leaves no kernel to get wrong.
    model, inputs, _ = load(LANGUAGE_MODEL, torch.float32, activation_function="gelu_pytorch_tanh")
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
    parser.add_argument("only", nargs="*", help='parts of the models\' names, or "faults"')
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    options = parser.parse_args()
    only = options.only
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with scratch() as folder:
        for name, (_, _, trained) in MODELS.items():
            if only and not any(part in name for part in only):
                continue
            for dtype in options.dtype or DTYPES:
                model, inputs, labels = load(name, getattr(torch, dtype))
                title = f"{name.partition('/')[2]} {dtype}"
                judge(f"{title} inference", capture(folder / "run.h5", model, inputs))
                if trained:
                    judge(f"{title} training", capture(folder / "run.h5", model, inputs, labels))
        if not only or "faults" in only:
            planted_faults(folder)


if __name__ == "__main__":
    main()
