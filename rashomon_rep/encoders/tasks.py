"""Reading and embedding a few samples, which is the same in a thread and on a Dask worker."""

import functools
import hashlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from rashomon_rep.encoders.inputs import Samples, UnreadableInputError, as_segments, make_read_error
from rashomon_rep.encoders.model import Batch, BatchRunner, Model
from rashomon_rep.encoders.types import Outputs, Text
lazy from rashomon_rep.encoders import images

# The default images or tokens per forward pass. Small batches keep activations in the CPU cache.
CPU_BATCH_LENGTHS = frozendict(image=4, text=384)
GPU_BATCH_LENGTHS = frozendict(image=64, text=16_384)

# A read error replaces its sample, and is the last element of the task.
type Task = Iterable[Item | UnreadableInputError]
type Content = Text | bytes | images.DecodedImage


class Item(NamedTuple):
    """A sample that has been read, and the views for which it must be embedded."""

    row: int
    content: Content
    views: list[str]
    # 1 for an image, and the token count for a text.
    length: int = 1
    path: str | None = None

    @property
    def size(self) -> int:
        """The characters of a text, or the bytes of an image."""
        content = self.content
        return sum(map(len, content)) if isinstance(content, tuple) else len(content)

    def compute_key(self) -> bytes:
        """Hash the content that will be decoded, so that the key holds even if the file changes."""
        if not isinstance(self.content, str | tuple):
            return images.hash_image(self.content)
        # UTF-8 has no byte 0xFF, so a pair's key differs from that of every single text.
        return hashlib.sha256(b"\xff".join(map(str.encode, as_segments(self.content)))).digest()

    def decode_content(self) -> Text | images.DecodedImage:
        if not isinstance(self.content, bytes):
            return self.content
        try:
            return images.decode_image(self.content)
        except Exception as error:  # Pillow's decoders raise many types.
            raise make_read_error(self.row, "image", error, self.path) from error


class SampleReader:
    """Reads one job's samples by row, from any thread."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self.modality = samples.modality
        self.texts = samples.read_texts() if self.modality == "text" else []
        # ``Item.size`` of each row that has been read.
        self.sizes = np.zeros(len(samples), np.int64)

    def __len__(self) -> int:
        return len(self._samples)

    def read_item(self, row: int) -> Item:
        if self.modality == "text":
            item = Item(row, self.texts[row], [])
        else:
            sample = None
            try:
                sample = self._samples[row]
                item = Item(row, images.read_image(sample), [], path=images.get_path(sample))
            except Exception as error:  # A dataset may raise any type.
                raise make_read_error(row, "image", error, images.get_path(sample)) from error
        self.sizes[row] = item.size
        return item

    @functools.cached_property
    def keys(self) -> list[bytes]:
        """The cache key of each row before the first unreadable one, which the job reports."""
        keys = []
        with suppress(UnreadableInputError):
            for row in range(len(self)):
                keys.append(self.read_item(row).compute_key())
        return keys

    def decode_first_sample(self) -> Text | images.DecodedImage:
        return self.read_item(0).decode_content()


@dataclass
class TaskResult:
    """A task's outputs and the batches that have yet to run, each with its view name."""

    outputs: list[tuple[str, list[int], Outputs]] = field(default_factory=list)
    pending_batches: list[tuple[str, Batch]] = field(default_factory=list)
    error: UnreadableInputError | None = None


class Workers(Protocol):
    thread_count: int
    # The preferred number of images or tokens per task.
    task_length: int

    def run_tasks(self, tasks: Sequence[Task]) -> Generator[TaskResult]:
        """Yield each task's finished result, in order."""


class TaskRunner:
    """Runs tasks through the models of one job."""

    def __init__(self, models: Mapping[str, Model], precision: str) -> None:
        self._runners = {view: BatchRunner(model, precision) for view, model in models.items()}
        is_on_cpu = all(model.device.type == "cpu" for model in models.values())
        batch_lengths = CPU_BATCH_LENGTHS if is_on_cpu else GPU_BATCH_LENGTHS
        self.batch_length = batch_lengths[next(iter(models.values())).modality]

    def start_task(self, task: Task) -> TaskResult:
        """Preprocess the samples, and run the reentrant CPU models. This is thread-safe."""
        result = TaskResult()
        prepared: dict[str, dict[int, object]] = {view: {} for view in self._runners}
        for item in task:
            try:
                if isinstance(item, UnreadableInputError):
                    raise item
                sample = item.decode_content()
            except UnreadableInputError as error:
                result.error = error
                break
            for view in item.views:
                preprocessing = self._runners[view].model.preprocessing
                prepared[view][item.row] = preprocessing.prepare_sample(sample)
            # Free the decoded image before the next one is read.
            del sample, item
        for view, runner in self._runners.items():
            for batch in runner.make_batches(prepared[view]):
                if runner.model.is_reentrant and runner.model.device.type == "cpu":
                    result.outputs.append((view, batch.rows, runner.run_batch(batch)))
                else:
                    result.pending_batches.append((view, batch))
        return result

    def finish_task(self, result: TaskResult) -> TaskResult:
        """Run the pending batches. Only one thread at a time may call this."""
        for view, batch in result.pending_batches:
            result.outputs.append((view, batch.rows, self._runners[view].run_batch(batch)))
        return TaskResult(result.outputs, error=result.error)


def split_into_batches(items: list[Item], length: int, batch_size: int | None) -> list[list[Item]]:
    """Split items, sorted longest first, into batches of ``batch_size`` or of padded ``length``."""
    batches = []
    start = 0
    while start < len(items):
        size = int(batch_size or max(1, length // max(1, items[start].length)))
        batches.append(items[start : start + size])
        start += size
    return batches
