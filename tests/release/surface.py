"""What programs can rely on: names, signatures, flags, JSON keys and exit statuses.

`d29b438.json` is this module's output at that commit, and is never rewritten. To pin a later
release, run `python -m tests.release.surface` in an empty folder, and keep the output beside it.
"""

import enum
import inspect
import json
import re
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import adump
from adump.cli import main

MANUAL = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
# The manual never has users build these, so their constructors are private.
RETURNED = {"Comparison", "DiffResult", "Dump", "Operator", "Recorder", "Tensor", "Result", "Call"}
# The keys of these objects are data: a user's attributes, or facts about one machine.
FREE_FORM = {"versions", "attrs", "additional_info"}
COMMANDS = """
    ls good.h5 --json
    ls nan.h5 --nonfinite --json
    ls good.h5 --csv
    ls missing.h5
    show good.h5 1 --json
    show failed.h5 0 --json
    show good.h5 99
    diff good.h5 good.h5 --json
    diff bad.h5 good.h5 --json --metrics
    diff bad.h5 good.h5 --csv
    diff bad.h5 --reference Negate=numpy:negative --json
    diff good.h5 --reference Negate=numpy:negative
    diff good.h5 --reference Negate=numpy:negative --strict
    diff good.h5
    diff failed.h5 --json
    diff good.h5 failed.h5
    verify good.h5 --json
    verify cut.h5 --json
    replay bad.h5 -o replayed.h5 --kernel Negate=numpy:negative --json
    replay bad.h5 -o broken.h5 --kernel Negate=os:getcwd --json
    convert good.h5 -o copy.h5
    convert good.h5 -o copy.h5 --op 0
    recover cut.h5 -o recovered.h5
    export good.h5 -o good.npz
"""


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else plain_default(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def plain_default(value):
    return value.__name__ if callable(value) else repr(value)


def members(kind):
    """The members of a class that the manual names, with their parameters if they are methods."""
    if issubclass(kind, enum.Enum):
        return {item.name: item.value for item in kind}
    names = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}
    named = (n for n in sorted(names) if n[0] != "_" and re.search(rf"[`.]{n}\b", MANUAL))
    found = {name: getattr(kind, name, None) for name in named}
    return {name: parameters(m) if inspect.isfunction(m) else None for name, m in found.items()}


def write_dumps():
    x = np.linspace(1, 2, 64, dtype="f4").reshape(4, 16)
    for path, factor in (("good.h5", -1), ("bad.h5", -2), ("nan.h5", np.nan)):
        with adump.capture(path):
            y = adump.record("Negate")(lambda x, factor=factor: x * factor)(x)
            adump.record("Shift")(lambda x: x + 1)(y)
    with adump.capture("failed.h5") as recorder:
        with recorder.op(adump.OperatorInfoBuilder("Launch", "launch").task(0, 1, 2).build()):
            pass
        recorder.report_exception(0, 1, 2, 507015)
    Path("cut.h5").write_bytes(Path("good.h5").read_bytes()[:-2000])


def key_paths(data, path=""):
    """Each key of some JSON data, such as `ops[].results[].label`."""
    if isinstance(data, list):
        return {found for item in data for found in key_paths(item, f"{path}[]")}
    if not isinstance(data, dict) or path.rpartition(".")[2] in FREE_FORM:
        return set()
    keys = {f"{path}.{key}".lstrip("."): value for key, value in data.items()}
    return {*keys, *(found for key, value in keys.items() for found in key_paths(value, key))}


def outcome(command):
    done = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    found = {"status": int(done.exit_code)}
    if "--json" in command:
        found["keys"] = dict.fromkeys(sorted(key_paths(json.loads(done.stdout))))
    if "--csv" in command:
        found["columns"] = done.stdout.splitlines()[0].split(",")
    return found


def surface():
    write_dumps()
    names = {}
    for module in (adump, adump.kernels, adump.runtime, adump.testing):
        for name in module.__all__:
            value, about = getattr(module, name), {}
            if inspect.isclass(value):
                about["members"] = members(value)
            built = inspect.isclass(value) and not issubclass(value, enum.Enum | Warning)
            if inspect.isfunction(value) or (built and name not in RETURNED):
                about["parameters"] = parameters(value)
            names[f"{module.__name__}.{name}"] = about
    result = adump.diff("bad.h5", "good.h5")
    fault = result.first_fault
    for value in (fault, fault.diagnosis, fault.results[0], fault.results[0].comparison.worst):
        names[f"result of diff: {type(value).__name__}"] = {"members": members(type(value))}
    flags = {
        name: {
            flag: {"is_flag": getattr(option, "is_flag", False), "multiple": option.multiple}
            for option in command.params
            for flag in option.opts
        }
        for name, command in main.commands.items()
    }
    lines = [line.strip() for line in COMMANDS.strip().splitlines()]
    return {"names": names, "flags": flags, "commands": {line: outcome(line) for line in lines}}


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
