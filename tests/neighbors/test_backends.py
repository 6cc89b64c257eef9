"""Backend selection, and behavior specific to the torch, faiss and custom backends."""

import pickle
import sys

import numpy as np
import pytest
import torch

from rashomon_rep.neighbors import CosineIndex, FaissBackend, NumpyBackend, TorchBackend, _choice
from rashomon_rep.neighbors._gpu import support
from tests.brute_force import assert_exact, find_nearest, overlap
from tests.neighbors.backends import MinimalBackend, needs_cuda

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "annoy"}, "backend must be .* got 'annoy'"),
        ({"backend": MinimalBackend}, "an instance"),
        ({"device": "graphics"}, "device must be"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"backend": "faiss", "device": "cuda:99"}, "cuda:99"),
        ({"backend": TorchBackend(), "device": "cuda:99"}, "cuda:99"),
        ({"backend": NumpyBackend("int4")}, "product must be"),
        ({"backend": FaissBackend("Nonsense")}, "factory"),
    ],
)
def test_invalid_backend_or_device_raises(options, message):
    with pytest.raises(ValueError, match=message):
        CosineIndex(np.eye(3), **options)


def test_missing_faiss_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[faiss\]"'):
        CosineIndex(np.eye(3), backend="faiss")


def test_auto_selects_a_gpu_for_large_pools_only(monkeypatch):
    monkeypatch.setattr(_choice, "_has_cuda", lambda: True)
    assert isinstance(_choice.resolve_backend("auto", "auto", 10**8), TorchBackend)
    assert isinstance(_choice.resolve_backend("auto", "auto", 10**4), NumpyBackend)
    assert isinstance(_choice.resolve_backend("auto", "cpu", 10**8), NumpyBackend)


@without_gpu
@pytest.mark.parametrize("backend", ["auto", "torch", "faiss", TorchBackend("cuda")])
def test_a_pool_from_a_gpu_is_searched_on_the_cpu(backend, rng):
    index = CosineIndex(pool := rng.normal(size=(50, 6)))
    index.backend, index.device = backend, "cuda"
    restored = pickle.loads(pickle.dumps(index))
    np.testing.assert_array_equal(restored.search(index.rows, 3)[1], find_nearest(pool, pool, 3))


@pytest.fixture
def lowered_precision():
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = cuda.fp32_precision, cpu.fp32_precision
    cuda.fp32_precision, cpu.fp32_precision = "tf32", "bf16"
    yield
    cuda.fp32_precision, cpu.fp32_precision = before


@pytest.mark.usefixtures("lowered_precision")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("product", ["float32", "float16"])
def test_result_is_independent_of_autocast_and_precision_flags(device, product, rng):
    assert support.is_precision_lowered(torch.device(device))
    pool = rng.normal(size=(9000, 64))
    with torch.autocast(device):
        index = CosineIndex(pool, backend=TorchBackend(device, product=product))
        result = index.search(index.rows[:100], 10)
        assert torch.is_autocast_enabled(device)
    assert_exact(pool[:100], pool, *result)
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def test_approximate_faiss_finds_most_neighbors(rng):
    backend = FaissBackend("HNSW16", search_parameters={"efSearch": 64})
    index = CosineIndex(pool := rng.normal(size=(2000, 16)), backend=backend)
    assert (
        overlap(index.search(index.rows[:50], 10)[1], find_nearest(pool[:50], pool, 10)).mean()
        > 0.9
    )


def test_incomplete_faiss_results_fall_back_to_exact_search(rng):
    index = CosineIndex(pool := rng.normal(size=(2000, 16)), backend=FaissBackend("IVF32,Flat"))
    assert_exact(pool[:20], pool, *index.search(index.rows[:20], 500))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda values, ids: (ids, values),
        lambda values, ids: (values, ids + 1000),
        lambda values, ids: (values[:, :1], ids[:, :1]),
    ],
)
def test_invalid_result_of_a_custom_backend_raises(corrupt, rng):
    class CorruptBackend(MinimalBackend):
        def search(self, index, queries, k):
            return corrupt(*super().search(index, queries, k))

    index = CosineIndex(rng.normal(size=(30, 4)), backend=CorruptBackend())
    with pytest.raises(ValueError, match=r"CorruptBackend\.search must return"):
        index.search(index.rows, 3)
