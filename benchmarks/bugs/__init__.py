"""Corpora of kernel bugs, to measure how often adump's explanations are right.

The corpora are model-written, kernels and labels alike, without sight of adump's source or tests.
Each subpackage is one corpus, and lists its bugs in `BUGS`:

    python -m benchmarks.bugs first [--family F] [--name PATTERN] [--json FILE] [--check]

A kernel is a tiled program over flat buffers, emulated with NumPy. Its first argument names the one
slip that it makes, or is None for the mended kernel. It computes in float32, and its results are
rounded once to the bug's dtype.
"""
