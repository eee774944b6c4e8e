"""Capture and diff of distilgpt2 with 128 tokens, against msprobe (PyPI: mindstudio-probe).

msprobe patches PyTorch, so each tool captures in a process of its own, and it is installed apart:

    make .venv/benchmarks
    python -m benchmarks.msprobe --msprobe .venv/msprobe
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import ADUMP, figure, measure, scratch

MODEL = "distilbert/distilgpt2"
TOKENS = 128
STEPS = 3
# So early that nearly every operator differs, and has to be blamed or cleared.
FAULTY_MODULE = "transformer.h.0.attn.c_attn"


def run(tool, folder):
    """Capture three steps, then a golden and a faulty one, and print each step's seconds."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    inputs = torch.randint(50257, (STEPS, 1, TOKENS), generator=torch.Generator().manual_seed(0))
    inputs = list(inputs)
    torch.set_grad_enabled(False)
    model(inputs[0])  # maps the weights into memory
    print(json.dumps({"adump": with_adump, "msprobe": with_msprobe}[tool](model, inputs, folder)))


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def with_adump(model, inputs, folder):
    import adump
    from tests.support.torch_faults import FAULTS, Planted

    def capture(name, steps):
        with adump.capture(folder / name, torch=True) as recorder:
            for ids in steps:
                model(ids)
                recorder.step()

    def synced(name, steps):
        os.sync()
        return timed(capture, name, steps) / len(steps)

    # A capture's first step also writes the weights, which later steps only hash.
    first = [synced(name, inputs[:1]) for name in ("spare.h5", "again.h5", "golden.h5")]
    seconds = [synced("steps.h5", inputs)]
    with Planted(FAULTS["scale of 0.1%"], model.get_submodule(FAULTY_MODULE)):
        capture("faulty.h5", inputs[:1])
    return {"step": seconds, "first": first, "plain": [timed(model, ids) for ids in inputs]}


def with_msprobe(model, inputs, folder):
    from msprobe.pytorch import PrecisionDebugger

    from tests.support.torch_faults import FAULTS, Planted

    debugger = PrecisionDebugger(task="tensor", dump_path=str(folder / "msprobe"), level="L1")

    def capture(ids):
        debugger.start(model)
        model(ids)
        debugger.stop()
        debugger.step()

    seconds = [timed(capture, ids) for ids in inputs]
    with Planted(FAULTS["scale of 0.1%"], model.get_submodule(FAULTY_MODULE)):
        capture(inputs[0])
    return {"step": seconds}


def megabytes(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    return sum(file.stat().st_size for file in files) / 1e6


def compare(folder, peer):
    def seconds(tool, environment):
        command = [sys.executable, "-m", __spec__.name, "--run", tool, "--folder", folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"capturing with {tool} failed:\n{done.stderr[-2000:]}")
        os.sync()  # so that the next measurement does not pay for this one's writes
        line = next(line for line in done.stdout.splitlines() if line.startswith('{"step"'))
        return {name: statistics.median(taken) for name, taken in json.loads(line).items()}

    ours, theirs = seconds("adump", None), seconds("msprobe", peer)
    figure("a step, uncaptured", ours["plain"], "s")
    figure("a step, adump, in a capture of three", ours["step"], "s")
    figure("a step, adump, in a capture of its own", ours["first"], "s")
    figure("a step, msprobe", theirs["step"], "s")
    figure("capture: times faster than msprobe", theirs["step"] / ours["step"], at_least=3)
    figure("  for a capture of one step", theirs["step"] / ours["first"], at_least=3)

    steps = [folder / "msprobe" / f"step{number}" for number in range(STEPS + 1)]
    our_size, their_size = megabytes(folder / "steps.h5"), megabytes(*steps[:STEPS])
    figure("three steps, adump", our_size, "MB")
    figure("three steps, msprobe", their_size, "MB")
    figure("disk: share of msprobe's", 100 * our_size / their_size, "%", at_most=40)

    diff = [*ADUMP, "diff", folder / "faulty.h5", folder / "golden.h5"]
    report = json.loads(subprocess.run([*diff, "--json"], capture_output=True).stdout)
    if not report["first_fault"]["name"].startswith(FAULTY_MODULE):
        sys.exit(f"the diff blamed {report['first_fault']}")
    our_time, our_memory = measure(diff, codes=(1,))
    equal_time, _ = measure([*ADUMP, "diff", folder / "golden.h5", folder / "again.h5"])
    faulty, golden = (next(step.glob("*/dump.json")) for step in (steps[-1], steps[0]))
    command = [sys.executable, "-c", "from msprobe.msprobe import main; main()", "compare"]
    command += ["-tp", faulty, "-gp", golden, "-o", folder / "compared"]
    their_time, their_memory = measure(command, env=peer)
    if not any((folder / "compared").glob("compare_result*")):
        sys.exit("msprobe compare wrote no result")
    figure("adump diff", our_time, "s")
    figure("adump diff of two equal runs", equal_time, "s")
    figure("msprobe compare", their_time, "s")
    figure("diff: times faster than msprobe", their_time / our_time, at_least=6)
    figure("adump diff, largest process", our_memory, "MB")
    figure("msprobe compare, largest process", their_memory, "MB")
    figure("diff: share of msprobe's memory", 100 * our_memory / their_memory, "%", at_most=50)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--msprobe", type=Path, metavar="DIR", help="where msprobe is installed")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        run(options.run, options.folder)
    elif options.msprobe and (options.msprobe / "msprobe").is_dir():
        with scratch() as folder:
            compare(folder, {**os.environ, "PYTHONPATH": str(options.msprobe.absolute())})
    else:
        parser.error("--msprobe must name the directory that msprobe is installed in; see --help")


if __name__ == "__main__":
    main()
