"""`adump precision` on pretrained models: is its advice right, and does following it help?

    python -m benchmarks.precision [overflow] [rounding] [quantised]

It downloads flan-t5-small and all-MiniLM-L6-v2 from Hugging Face.
"""

import copy
import shutil
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import adump
from benchmarks.harness import ADUMP, figure, scratch
from tests.support.quantising import OneBatch, debugger_sqnr

PROMPTS = [
    "Translate English to German: The house is wonderful.",
    "Answer the following question. What is the boiling point of water?",
    "Summarize: The committee met on Monday and agreed to delay the vote until the spring.",
    "Write a sentence about a dog that lives in a lighthouse.",
    "Translate English to French: My brother reads a book every evening.",
    "Explain why the sky is blue.",
    "Continue the story: Once upon a time there was a small village by the sea.",
    "Give a tip for sleeping well.",
]
SENTENCE = "The quick brown fox jumps over the lazy dog."


def error(actual, exact):
    actual, exact = (np.asarray(array, np.float64) for array in (actual, exact))
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def captured(path, run):
    with adump.capture(path, torch=True, overwrite=True):
        result = run()
    return path, result


def studied(label, *dumps, **options):
    start = time.process_time()
    frame = adump.precision(*dumps, **options)
    figure(f"{label}: processor time", time.process_time() - start, "s")
    figure(f"{label}: modules kept, of {len(frame)}", len(frame.attrs["keep"]))
    return frame


def overflow(folder):
    """flan-t5-small in float16. The advice comes from the first prompt, and is tried on all."""
    name = "google/flan-t5-small"
    wide = transformers.T5ForConditionalGeneration.from_pretrained(name).eval()
    half = copy.deepcopy(wide).half()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]

    def answers(model):
        return [model.generate(**prompt, max_new_tokens=24) for prompt in prompts]

    def logits(model, at=0):
        return model(**prompts[at], decoder_input_ids=due[at], use_cache=False).logits

    def report(label, model, **targets):
        errors = [error(logits(model, at), logits(wide, at)) for at in range(len(prompts))]
        same = sum(map(torch.equal, answers(model), due))
        figure(f"flan-t5-small, {label}: error of the first prompt's logits", errors[0])
        figure(f"flan-t5-small, {label}: of the worst prompt's", max(errors), **targets)
        figure(f"flan-t5-small, {label}: answers as in float32, of {len(due)}", same)

    due, too_large = answers(wide), set()
    hooks = [
        module.register_forward_hook(
            lambda _, __, result, path=path: (
                too_large.add(path) if result.abs().max() > 65504 else None
            )
        )
        for path, module in wide.named_modules()
        if isinstance(module, torch.nn.Linear)
    ]
    logits(wide)
    for hook in hooks:
        hook.remove()
    print("forward hooks find too large for float16:", *sorted(too_large))
    report("float16", half)
    expected, _ = captured(folder / "wide.h5", lambda: logits(wide))
    actual, _ = captured(folder / "half.h5", lambda: logits(half))
    cases = {"float32 dump": [expected], "float16 dump": [actual], "both": [actual, expected]}
    for label, dumps in cases.items():
        frame = studied(f"flan-t5-small, {label}", *dumps)
        named = set(frame.module[frame.overflows & ~frame.only_inside])
        figure(
            f"flan-t5-small, {label}: named or missed wrongly", len(named ^ too_large), at_most=0
        )
        figure(f"flan-t5-small, {label}: predicted error", frame.attrs["error_if_kept"])
        mended = copy.deepcopy(half)
        for path in frame.attrs["keep"]:
            module = copy.deepcopy(wide.get_submodule(path))
            if not path.endswith("wo"):  # T5 casts the input of wo, and promotes after it
                module.register_forward_hook(lambda _, __, result: result.half())
            mended.set_submodule(path, module)
        report(f"{label}, mended", mended, at_most=0.01)


def rounding(folder):
    """all-MiniLM-L6-v2 in bfloat16, where no module stands out, with the error to be halved."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    wide = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    narrow = copy.deepcopy(wide).bfloat16()
    feed = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    expected, exact = captured(folder / "wide.h5", lambda: wide(**feed)[0])
    actual, got = captured(folder / "narrow.h5", lambda: narrow(**feed)[0])
    figure("MiniLM, bfloat16: error", before := error(got.float(), exact))
    simulated = adump.precision(expected, narrow="bfloat16", max_error=1, trials=2)
    figure("MiniLM, bfloat16: error as simulated from the float32 dump", simulated.attrs["error"])
    frame = studied("MiniLM, bfloat16", actual, expected, max_error=before / 2)
    figure("MiniLM, bfloat16: largest added error, in roundoffs", frame.added_error.max() * 2**8)
    figure("MiniLM, bfloat16: predicted error", frame.attrs["error_if_kept"])
    mixed = copy.deepcopy(wide)
    with _ByModule(mixed, frame.attrs["keep"]):
        figure(
            "MiniLM, bfloat16: error after following the advice",
            error(mixed(**feed)[0].float(), exact),
        )


class _ByModule(torch.overrides.TorchFunctionMode):
    """Runs the functions of some modules in float32, and those of all others in bfloat16."""

    def __init__(self, model, keep):
        super().__init__()
        self.types = [torch.float32]
        for path, module in model.named_modules():
            dtype = torch.float32 if path in keep else torch.bfloat16
            module.register_forward_pre_hook(lambda *_, dtype=dtype: self.types.append(dtype))
            module.register_forward_hook(self._leave)

    def _leave(self, *_):
        self.types.pop()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def cast(value):
            floating = isinstance(value, torch.Tensor) and value.is_floating_point()
            return value.to(self.types[-1]) if floating else value

        if func is torch.nn.functional.dropout:  # it computes nothing here
            return args[0]
        return func(*map(cast, args), **{k: cast(v) for k, v in (kwargs or {}).items()})


def quantised(folder):
    """all-MiniLM-L6-v2 in int8, by onnxruntime's quantiser."""
    name = "Xenova/all-MiniLM-L6-v2"
    plain = shutil.copy(hf_hub_download(name, "onnx/model.onnx"), folder / "plain.onnx")
    small = folder / "int8.onnx"
    feed = dict(transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="np"))
    np.savez(inputs := folder / "inputs.npz", **feed)

    def dump_of(model):
        command = ["run", model, "--inputs", inputs, "-o", model.with_suffix(".h5"), "--overwrite"]
        subprocess.run([*ADUMP, *command], check=True, capture_output=True)
        return model.with_suffix(".h5")

    def output(model):
        return onnxruntime.InferenceSession(model).run(None, feed)[0]

    def static(**options):
        options["op_types_to_quantize"] = ["MatMul"]
        quantization.quantize_static(plain, small, OneBatch(feed), **options)

    def dynamic(**options):
        quantization.quantize_dynamic(plain, small, **options)

    expected = dump_of(plain)
    static()
    frame = adump.precision(dump_of(small), expected, tensors=True).set_index(["kind", "name"])
    theirs = debugger_sqnr(str(plain), str(small), feed)
    ours = frame.reindex(list(theirs))[["sqnr_db", "expected_sqnr_db"]].to_numpy()
    # Where nothing is lost, adump says infinity, and the debugger divides by float64's epsilon.
    apart = abs(np.minimum(ours, 300) - np.minimum(list(theirs.values()), 300))
    figure(
        f"MiniLM, int8: of the debugger's {len(theirs)} tensors, missing",
        np.isnan(apart).any(1).sum(),
        at_most=0,
    )
    figure(
        "MiniLM, int8: largest difference from its qdq_err", apart[:, 0].max(), "dB", at_most=0.1
    )
    figure("MiniLM, int8: and from its xmodel_err", apart[:, 1].max(), "dB", at_most=0.1)
    with adump.open(expected) as dump:
        modules = {op.name: op.module or op.name for op in dump.ops}
    for quantise in (static, dynamic):
        label = f"MiniLM, {quantise.__name__} int8"
        quantise()
        figure(f"{label}: error", error(output(small), output(plain)))
        found = studied(label, dump_of(small), expected, max_error=0.05).attrs
        figure(f"{label}: predicted error, for a limit of 0.05", found["error_if_kept"])
        quantise(nodes_to_exclude=[node for node in modules if modules[node] in found["keep"]])
        figure(f"{label}: error after following the advice", error(output(small), output(plain)))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    for part in (overflow, rounding, quantised):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with scratch() as folder:
                part(folder)
