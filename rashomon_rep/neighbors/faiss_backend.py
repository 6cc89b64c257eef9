"""The faiss backend."""

import threading
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from rashomon_rep._utils import import_optional
from rashomon_rep.neighbors.base import Backend, SearchResult
from rashomon_rep.neighbors.numpy_backend import NumpyBackend
from rashomon_rep.neighbors.rows import UnitRows

_MAX_GPU_K = 2048
# GPU indexes must not be searched by two threads at once.
_gpu_lock = threading.Lock()


class _Index(NamedTuple):
    faiss_index: Any
    pool: UnitRows
    gpu_resources: object


@dataclass(eq=False, repr=False)
class FaissBackend(Backend):
    """Search with faiss, on the CPU or a CUDA GPU. It needs the ``faiss`` or ``faiss-gpu`` extra.

    Parameters
    ----------
    factory : str, default="Flat"
        A faiss index-factory string. Anything but ``"Flat"``, such as ``"HNSW32"`` or
        ``"IVF1024,Flat"``, makes the search approximate.
    search_parameters : dict, optional
        faiss's run-time parameters, such as ``{"nprobe": 16}`` or ``{"efSearch": 128}``.
    device : str, default="auto"
        ``"auto"`` uses a GPU for the exact index if faiss sees one.
    """

    factory: str = "Flat"
    _: KW_ONLY
    search_parameters: Mapping[str, float] | None = None
    device: str = "auto"

    @property
    def exact(self) -> bool:
        return self.factory == "Flat"

    def build(self, pool: UnitRows) -> _Index:
        faiss = import_optional("faiss", "faiss" if self.device in ("auto", "cpu") else "faiss-gpu")
        gpu = self._select_gpu(faiss.get_num_gpus())
        resources = None
        try:
            index = faiss.index_factory(pool.shape[1], self.factory, faiss.METRIC_INNER_PRODUCT)
            for name, value in (self.search_parameters or {}).items():
                faiss.ParameterSpace().set_index_parameter(index, name, value)
            if gpu is not None:
                resources = faiss.StandardGpuResources()
                index = faiss.index_cpu_to_gpu(resources, gpu, index)
            index.train(pool)
            index.add(pool)
        except RuntimeError as error:
            raise ValueError(
                f"faiss cannot build {self!r} on a pool of shape {pool.shape}. Check the factory "
                f"string and its parameters, or use the exact 'Flat'. Cause: {error}"
            ) from error
        return _Index(index, pool, resources)

    def search(self, index: _Index, queries: UnitRows, k: int) -> SearchResult:
        if index.gpu_resources is None:
            return index.faiss_index.search(queries, int(k))
        if k > _MAX_GPU_K:
            return NumpyBackend("float32").search_once(index.pool, queries, k)
        with _gpu_lock:
            return index.faiss_index.search(queries, int(k))

    def _select_gpu(self, n_gpus: int) -> int | None:
        if self.device in ("auto", "cpu"):
            return 0 if self.device == "auto" and n_gpus and self.exact else None
        device_type, _, ordinal = str(self.device).partition(":")
        if device_type != "cuda" or int(ordinal or 0) >= n_gpus:
            raise ValueError(
                f"device={self.device!r} is not available: faiss finds {n_gpus} CUDA devices. "
                "Install the 'faiss-gpu' extra instead of 'faiss', or use backend='torch'."
            )
        return int(ordinal or 0)
