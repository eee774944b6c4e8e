"""ONNX models with the optimiser on: false alarms, planted wrong rewrites, and the capture's time.

    python -m benchmarks.onnx_optimised [PATTERN] [--keep FOLDER]

It downloads all-MiniLM-L6-v2 from Hugging Face. The other models have random weights. A wrong
rewrite is planted by giving the optimiser a copy of the model with one weight slightly scaled.
"""

import argparse
import logging
import re
import time
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import adump
from adump.builders.onnx.capture import OnnxRun
from benchmarks.harness import figure, scratch
from tests.support.onnx_models import optimise_instead
from tests.support.quantising import OneBatch


def minilm(file, folder):
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(1000, 20_000, (2, 24))
    mask = (np.arange(24) < [[24], [15]]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")), feed


@cache
def exported(kind, dynamo, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    if kind == "resnet":
        sizes = {"depths": [2] * 4, "hidden_sizes": [32, 64, 128, 256], "embedding_size": 32}
        config = transformers.ResNetConfig(layer_type="basic", num_labels=100, **sizes)
        model, x = transformers.ResNetForImageClassification(config), torch.randn(2, 3, 64, 64)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        config = transformers.LlamaConfig(
            vocab_size=500, num_hidden_layers=2, use_cache=False, **sizes
        )
        model, x = transformers.LlamaForCausalLM(config), torch.randint(500, (2, 16))
    path = folder / f"{kind}-exported.onnx"
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    return onnx.load(path), {"x": x.numpy()}


def halved(build, folder):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, feed = build(folder)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    return convert_float_to_float16(copy, keep_io_types=True), feed


def quantised(build, activations, folder):
    from onnxruntime import quantization

    model, feed = build(folder)
    onnx.save(model, source := folder / "float.onnx")
    kind = getattr(quantization.QuantType, activations)
    target = folder / "quantised.onnx"
    # Weights of 7 bits, since processors without VNNI saturate on 8.
    quantization.quantize_static(
        source, target, OneBatch(feed), activation_type=kind, reduce_range=True
    )
    return onnx.load(target), feed


RESNET, LLAMA = partial(exported, "resnet", False), partial(exported, "llama", True)
MINILM = partial(minilm, "model")
# Each with the factor that spoils one weight.
MODELS = {
    "all-MiniLM-L6-v2": (MINILM, 1.001),
    "all-MiniLM-L6-v2, dynamic int8": (partial(minilm, "model_quantized"), 1.2),
    "ResNet-18": (RESNET, 1.001),
    "ResNet-18, float16": (partial(halved, RESNET), 1.2),
    "ResNet-18, QDQ int8": (partial(quantised, RESNET, "QInt8"), 1.5),
    "ResNet-18, QDQ uint8": (partial(quantised, RESNET, "QUInt8"), 1.5),
    "Llama by dynamo": (LLAMA, 1.001),
    "Llama by dynamo, float16": (partial(halved, LLAMA), 1.2),
}


def spoiled(model, factor):
    """A copy with the weight, or its scale, of a product in the middle of the model changed."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    weights = {tensor.name: tensor for tensor in copy.graph.initializer}
    read = [n.input[1] for n in copy.graph.node if n.op_type in ("MatMul", "MatMulInteger", "Conv")]
    stems = (re.sub("_(quantized|DequantizeLinear_Output)$", "_scale", name) for name in read)
    names = [name for name in stems if name in weights]
    tensor = weights[names[len(names) // 2]]
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(values * values.dtype.type(factor), tensor.name))
    return copy


def captured(model, inputs, path, optimised="outputs"):
    start, run = time.perf_counter(), OnnxRun(model, inputs, None, 0, {})
    with adump.capture(path, overwrite=True) as recorder:
        run.record(recorder, optimised)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch|transformers|onnx")
    logging.disable(logging.WARNING)
    with scratch() as temporary:
        folder = options.keep or temporary
        for name, (build, factor) in MODELS.items():
            if not re.search(options.pattern, name):
                continue
            model, feed = build(folder)
            stem = folder / re.sub(r"\W+", "-", name)
            path, inputs, dump = (stem.with_suffix(end) for end in (".onnx", ".npz", ".h5"))
            onnx.save(model, path)
            np.savez(inputs, **feed)
            plain, whole = (captured(path, inputs, dump, how) for how in ("off", "outputs"))
            figure(f"{name}: capture, against one without the optimiser", whole / plain, "times")
            result = adump.diff(dump)
            figure(f"{name}: false alarms", len(result.faults), at_most=0)
            figure(f"{name}: unchecked, of {len(result.ops)}", result.counts["unchecked"])
            onnx.save(spoiled(model, factor), wrong := folder / "wrong.onnx")
            with pytest.MonkeyPatch.context() as patch:
                optimise_instead(patch, wrong)
                captured(path, inputs, dump := folder / f"{stem.name}-wrong.h5")
            figure(f"{name}: faults for a weight times {factor}", len(adump.diff(dump).faults))


if __name__ == "__main__":
    main()
