"""Exact cosine neighbor search, with a choice of backends."""

from rashomon_rep.neighbors.base import Backend
from rashomon_rep.neighbors.dask_backend import DaskBackend
from rashomon_rep.neighbors.faiss_backend import FaissBackend
from rashomon_rep.neighbors.index import CosineIndex
from rashomon_rep.neighbors.numpy_backend import NumpyBackend
from rashomon_rep.neighbors.torch_backend import TorchBackend

__all__ = ["Backend", "CosineIndex", "DaskBackend", "FaissBackend", "NumpyBackend", "TorchBackend"]
