"""The backends that the search tests run over."""

import numpy as np
import pytest
import torch

from rashomon_rep.neighbors import Backend, FaissBackend, NumpyBackend, TorchBackend
from rashomon_rep.neighbors._cpu.simd import VECTOR_BYTES


class MinimalBackend(Backend):
    def build(self, pool):
        return pool

    def search(self, index, queries, k):
        scores = queries @ index.T
        ids = np.argpartition(-scores, k - 1, axis=1)[:, :k]
        return np.take_along_axis(scores, ids, axis=1), ids


needs_int8 = pytest.mark.skipif(not VECTOR_BYTES, reason="needs an x86 processor with AVX2")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")

CODES = [pytest.param(product, marks=needs_int8) for product in ("int16", "int8")]
PRODUCTS = ["float32", *CODES]

BACKENDS = [
    pytest.param(NumpyBackend(), id="numpy-auto"),
    pytest.param(NumpyBackend("float32"), id="numpy-float32"),
    pytest.param(NumpyBackend("int16"), id="numpy-int16", marks=needs_int8),
    pytest.param(NumpyBackend("int8"), id="numpy-int8", marks=needs_int8),
    pytest.param(TorchBackend("cpu"), id="torch"),
    pytest.param(TorchBackend("cpu", product="float16"), id="torch-float16"),
    pytest.param(TorchBackend("cpu", product="float16", device_memory=1), id="torch-streamed"),
    pytest.param(FaissBackend(), id="faiss"),
    pytest.param(MinimalBackend(), id="user"),
    pytest.param(TorchBackend("cuda"), id="cuda", marks=needs_cuda),
    pytest.param(TorchBackend("cuda", product="fused"), id="cuda-fused", marks=needs_cuda),
    pytest.param(TorchBackend("cuda", product="float32"), id="cuda-float32", marks=needs_cuda),
    pytest.param(TorchBackend("cuda", device_memory=1), id="cuda-streamed", marks=needs_cuda),
    pytest.param(TorchBackend("mps"), id="mps", marks=needs_mps),
]
