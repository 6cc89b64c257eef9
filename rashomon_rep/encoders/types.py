"""The encoders' type aliases, and the parameters that configure a job."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

lazy from torch import Tensor, nn
lazy from torch.utils.data import Dataset

from rashomon_rep._utils import FilePath, Float32Array

if TYPE_CHECKING:  # These come with extras, so a lazy import could fail to resolve.
    from distributed import Client
    from sentence_transformers import SentenceTransformer
    from transformers import PreTrainedTokenizerBase

type TorchModule = nn.Module
type DaskClient = Client
type SentenceModel = SentenceTransformer
type Tokenizer = PreTrainedTokenizerBase

# Images or texts in a sequence, an array, a table or a dataset.
type SamplesLike = Iterable[object] | Dataset[object]
# One text, or a text pair.
type Text = str | tuple[str, str]
type Column = str | tuple[str, str] | None
# (width, height), or None for texts.
type ImageSize = tuple[int, int] | None
type Preprocess = Callable[..., object]
type ModelInputs = Tensor | Mapping[str, Tensor]
# "features", and for a classifier also "logits", each of shape (n_rows, width).
type Outputs = dict[str, Float32Array]
# The same for one sample: each has shape (width,).
type RowOutputs = dict[str, Float32Array]


# scikit-learn provides the repr, and expects estimators to compare by identity.
@dataclass(eq=False, repr=False, kw_only=True)
class JobSettings:
    """The parameters that control how a job runs. An encoder's other parameters select a model."""

    batch_size: int | None = None
    device: str = "auto"
    precision: str = "float32"
    cache_dir: FilePath | None = None
    cache_version: str | int | None = None
    column: Column = None
