import errno
import os
import tracemalloc

import numpy as np
import pytest
from joblib import Parallel, delayed

from rashomon_rep import LatentAgreementScorer, config_context
from rashomon_rep._utils.memory import allocate_file_array


@pytest.mark.parametrize("measure", ["ndcg_full", "spearman"])
def test_ranking_above_working_memory_uses_temporary_files(measure, rng):
    rows = rng.standard_normal((2_000_000, 8), np.float32)
    pool = [rows, rows[:, :6]]
    queries = [view[:2] + 1 for view in pool]
    scorer = LatentAgreementScorer(measure=measure).fit(pool)
    expected = scorer.transform(queries)
    tracemalloc.start()
    with config_context(working_memory=16):
        scores = scorer.transform(queries)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(scores, expected, rtol=1e-12)
    assert peak < 16 * 2**20


def test_file_backed_array_is_readable_in_joblib_workers():
    array = allocate_file_array((300, 7), np.int32)
    assert not array.any()
    array[:] = np.arange(7)
    assert Parallel(2)(delayed(np.sum)(array[row:]) for row in (0, 200)) == [6300, 2100]


def test_a_full_temporary_directory_raises_before_any_write(monkeypatch):
    def fail_allocation(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", fail_allocation, raising=False)
    with pytest.raises(OSError, match=r"Cannot reserve 4 MiB.*No space.*TMPDIR"):
        allocate_file_array((2**20,), np.int32)


@pytest.mark.parametrize("measure", ["cka", "cka_rbf"])
def test_kernel_matrix_above_working_memory_raises(measure, rng):
    pool = [rows := rng.normal(size=(1000, 8)), rows]
    scorer = LatentAgreementScorer(900, measure=measure).fit(pool)
    with config_context(working_memory=16), pytest.raises(MemoryError, match="n_neighbors=900"):
        scorer.transform(pool)
