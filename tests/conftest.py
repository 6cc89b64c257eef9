import os

import numpy as np
import pytest

from rashomon_rep.neighbors._choice import _has_cuda
from tests.classification_task import task  # noqa: F401

# Triton reads this when it is first imported, which torch may do in any test.
if not _has_cuda():
    os.environ["TRITON_INTERPRET"] = "1"

# The workers of `pytest -n` inherit these. Idle threads that spin would starve the other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
