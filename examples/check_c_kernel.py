"""Check the C kernel in interp.c, as it is and with each of its bugs. It needs a C compiler.

python check_c_kernel.py            # all of them
python check_c_kernel.py tail
"""

import ctypes
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import adump

BUGS = ["none", "tail", "stride", "out_of_bounds", "workspace", "crash"]


def build():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("interp.c"), f"{folder}/interp.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


LIBRARY = build()


def strides(array):
    return (ctypes.c_ssize_t * 3)(*(step // array.itemsize for step in array.strides))


def interp(x, coefficient, out, workspace, bug="none"):
    batches, pilots, subcarriers = x.shape
    LIBRARY.interp(
        *(x.ctypes, strides(x), coefficient.ctypes, strides(coefficient)),
        *(out.ctypes, workspace.ctypes),
        *(batches, pilots, coefficient.shape[1], subcarriers, BUGS.index(bug)),
    )


def check(bug, **options):
    return adump.check(
        functools.partial(interp, bug=bug),
        "InterpByCoeff",
        "batch pilot subcarrier, batch symbol pilot -> batch symbol subcarrier",
        sizes={"pilot": [2, 4], "symbol": [1, 10, 12]},
        dtypes="complex64",
        workspace=LIBRARY.workspace_size(),
        **options,
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or BUGS:
        print(f"bug: {name}\n{check(name)}\n")
