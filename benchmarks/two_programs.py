"""Correct ports of pretrained models: does each diff pass, and what does it cost?

    python -m benchmarks.two_programs [CASE ...] [--keep FOLDER]

It downloads two models from Hugging Face, and needs transformers and onnxscript. A diff's time is
held against that of judging both of its dumps alone. `--keep` keeps the dumps, and reuses them.
"""

import argparse
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import adump
from benchmarks.harness import ADUMP, figure, measure, scratch

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A dump outlives its process.", "Each operator is judged on its own recorded inputs."]
NEW_TOKENS, TRAINING_STEPS = 4, 2


def generation(path, dtype, attention):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        DECODER, dtype=dtype, attn_implementation=attention
    )
    prompt = transformers.AutoTokenizer.from_pretrained(DECODER)(
        "The capital of France is", return_tensors="pt"
    )
    with adump.capture(path, torch=True):
        model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def sentences():
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def encoding(path):
    model, inputs = Encoder().eval(), sentences()
    with torch.no_grad(), adump.capture(path, torch=True):
        model(**inputs)


def exported(path, dynamo, optimise=False):
    import onnxruntime

    inputs, graph = sentences(), path.with_suffix(".onnx")
    arguments = tuple(inputs.values())
    torch.onnx.export(
        Encoder().eval(), arguments, graph, input_names=[*inputs], opset_version=18, dynamo=dynamo
    )
    if optimise:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path.with_suffix(".optimised.onnx"))
        onnxruntime.InferenceSession(graph, options)
        graph = options.optimized_model_filepath
    np.savez(path.with_suffix(".npz"), **{name: ids.numpy() for name, ids in inputs.items()})
    subprocess.run(
        [*ADUMP, "run", graph, "--inputs", path.with_suffix(".npz"), "-o", path], check=True
    )


def training(path, checkpointed=False, foreach=False):
    model, inputs = Encoder().train(), sentences()
    if checkpointed:
        model.bert.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=foreach)
    torch.manual_seed(0)
    with adump.capture(path, torch=True):
        for _ in range(TRAINING_STEPS):
            first, second = model(**inputs)[:, 0]
            (first - second).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


RUNS = {
    "fused-bfloat16": partial(generation, dtype=torch.bfloat16, attention="sdpa"),
    "eager-float32": partial(generation, dtype=torch.float32, attention="eager"),
    "pytorch": encoding,
    "torchscript": partial(exported, dynamo=False),
    "dynamo": partial(exported, dynamo=True),
    "optimised": partial(exported, dynamo=False, optimise=True),
    "training": training,
    "checkpointed": partial(training, checkpointed=True),
    "foreach": partial(training, foreach=True),
}
# Each case is a run, with the run that it is held against.
CASES = {
    "fused-bfloat16": "eager-float32",
    "torchscript": "pytorch",
    "dynamo": "pytorch",
    "optimised": "torchscript",
    "checkpointed": "training",
    "foreach": "training",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    alone = {}
    with scratch() as folder:
        for case in options.cases or CASES:
            paths = [(options.keep or folder) / f"{name}.h5" for name in (case, CASES[case])]
            for path in paths:
                if not path.exists():
                    RUNS[path.stem](path)
                if path not in alone:
                    alone[path] = measure([*ADUMP, "diff", path, "--jobs", 1])
            seconds, peak = measure(
                [*ADUMP, "diff", *paths, "--jobs", 1]
            )  # raises unless it passes
            name = f"{case} passes against {CASES[case]}"
            both = sum(alone[path][0] for path in paths)
            figure(f"{name}: time", seconds, "s")
            figure(f"{name}: over judging both", seconds / both, "x", at_most=3)
            figure(f"{name}: peak memory", peak, "MB")
            figure(f"{name}: that of judging one", max(alone[path][1] for path in paths), "MB")


if __name__ == "__main__":
    main()
