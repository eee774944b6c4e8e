"""Writes ATB's files from the format's description, with no code of the reader's."""

from pathlib import Path

import ml_dtypes
import numpy as np

TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7}
TYPES |= {"uint32": 8, "int64": 9, "uint64": 10, "float64": 11, "bool": 12, "complex64": 16}
TYPES |= {"complex128": 17, "bfloat16": 27}
TITLES = (
    "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,"
    "Max,Min,Mean,Norm,Tensor Path\n"
)
X = (np.arange(6).reshape(2, 3) / 4).astype(ml_dtypes.bfloat16)
LAYER, LINEAR, SCALE = "2_Layer", "2_Layer/9_LinearOperation", "2_Layer/10_MulsOperation"


def write_tensor(path, array, **keys):
    """With `data=`, the file has only its header."""
    data = b"" if "data" in keys else array.tobytes()
    about = {"format": 2, "dtype": TYPES[array.dtype.name], "dims": ",".join(map(str, array.shape))}
    keys = {"$Version": "1.0", "$Object.Length": len(data), **about, **keys, "$End": 1}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes("".join(f"{k}={v}\n" for k, v in keys.items()).encode() + data)
    return Path(path)


def write_round(root, task="all", process="1_4242", count=0, error=0):
    """A layer of two operations, the first of which may be wrong. Shared tensors are saved once."""
    folder = Path(root, "atb_dump_data/data", process, str(count))
    folder.mkdir(parents=True)
    hidden = (X + count + 1 + error).astype(X.dtype)
    rows = TITLES
    for name, role, array, keys in (
        (LAYER, "in", X, {}),
        (LINEAR, "in", X, {"data": "2_intensor0.bin"}),
        (LINEAR, "out", hidden, {}),
        (SCALE, "in", hidden, {"data": "2_9_outtensor0.bin"}),
        (SCALE, "out", hidden + hidden, {}),
        (LAYER, "out", hidden + hidden, {"data": "2_10_outtensor0.bin"}),
    ):
        file = f"{name}/{'before' if role == 'in' else 'after'}/{role}tensor0.bin"
        if task != "statistics":
            write_tensor(folder / file, array, **keys)
        ids, types = zip(*(part.split("_") for part in name.split("/")), strict=True)
        wide = array.astype(float)
        figures = wide.max(), wide.min(), wide.mean(), np.linalg.norm(wide)
        cells = [process, str(count), "/".join(types), types[-1], "_".join(ids), f"{role}put", "0"]
        cells += ["bf16", "nd", "2x3", *("N/A" if task == "tensor" else f"{x:f}" for x in figures)]
        rows += (
            ",".join([*cells, "N/A" if task == "statistics" else f"/moved/{folder}/{file}"]) + "\n"
        )
    (folder / "statistic.csv").write_text(rows)
    return folder
