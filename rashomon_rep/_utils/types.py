"""Type aliases and numeric limits that several packages share."""

import os

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import sparray, spmatrix
lazy import torch

# Outside this range of row lengths, squared entries may overflow or underflow float64.
REGULAR_LENGTHS = (1e-100, 1e100)

type BoolArray = NDArray[np.bool_]
type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]
type IndexArray = NDArray[np.intp]

# A user-supplied view or column. DataFrames, tensors and Dask arrays are array-likes.
type ArrayInput = ArrayLike | sparray | spmatrix
type Device = str | torch.device
type FilePath = str | os.PathLike[str]
type RandomSeed = int | np.random.RandomState | None
