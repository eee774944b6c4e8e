import os
import resource

import numpy as np
import pytest

import adump


def test_more_ranks_than_the_process_may_open_files(cli):
    room = len(os.listdir("/dev/fd")) + 20  # noqa: PTH208
    ranks = room + 5
    for rank in range(ranks):
        with adump.capture("run/{rank}.h5", rank=rank):
            adump.record("Double")(lambda x: 2 * x)(np.full(3, rank))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    try:
        with adump.open("run") as run:
            assert (run.problems, run.incomplete) == ([], "")
            last = run.ops[-1].outputs[0]
            assert [op.outputs[0][0] for op in run.ops] == list(range(0, 2 * ranks, 2))
        assert cli("diff", "run", "run", "--jobs", 1).code == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with pytest.raises(adump.AdumpError, match="is closed"):
        last.numpy()
