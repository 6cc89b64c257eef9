"""Runs one job, which embeds samples with several models and returns Views.

The rows are split into tasks, for threads or for a cluster. A thread reads a task's samples and
preprocesses them for every model. On a CPU it also runs the models, which uses the cores better
than intra-op parallelism does. The calling thread runs GPU models and non-reentrant models, and is
the only one that writes results.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass

import numpy as np

from rashomon_rep._utils import check_choice, check_integer, check_result_fits, track_progress
from rashomon_rep.encoders._cache.variants import ModelCache
from rashomon_rep.encoders.determinism import require_determinism
from rashomon_rep.encoders.inputs import Samples, UnreadableInputError
from rashomon_rep.encoders.model import AUTOCAST_DTYPES, Model
from rashomon_rep.encoders.precision import get_reduced_formats
from rashomon_rep.encoders.tasks import Item, SampleReader, Task, Workers, split_into_batches
from rashomon_rep.encoders.types import DaskClient, JobSettings, Outputs, SamplesLike
from rashomon_rep.encoders.workers import ThreadWorkers
from rashomon_rep.views import Views

_TEXTS_PER_TOKENIZER_CALL = 4096


def encode_samples(
    model_contexts: Mapping[str, AbstractContextManager[Model]],
    X: SamplesLike,
    settings: JobSettings,
    cache_versions: Mapping[str, list[str]],
    client: DaskClient | None,
) -> Views:
    """Return each model's features under its view name, and the classifier's ``logits``."""
    precision = settings.precision
    check_choice("precision", precision, AUTOCAST_DTYPES)
    if settings.batch_size is not None:
        check_integer("batch_size", settings.batch_size)
    with ExitStack() as stack:
        models = {view: stack.enter_context(context) for view, context in model_contexts.items()}
        reader = SampleReader(Samples(X, _get_common_modality(models), settings.column))
        workers: Workers
        backend_formats = None
        if client is None:
            workers = ThreadWorkers(models, precision)
        else:
            # Importing this module raises without the dask extra.
            from rashomon_rep.encoders.cluster import ClusterWorkers

            cluster = ClusterWorkers(client, models, settings)
            workers = stack.enter_context(closing(cluster))
            if settings.cache_dir is not None:
                backend_formats = cluster.fetch_backend_formats()
        caches = {}
        if (cache_dir := settings.cache_dir) is not None:
            # Compute the keys first, because a forward pass may modify a model's attributes.
            for view, model in models.items():
                formats = get_reduced_formats(model, precision, backend_formats)
                versions = cache_versions[view]
                caches[view] = ModelCache(cache_dir, model, precision, formats, versions, reader)
        job = _Job(models, caches, reader, workers, settings.batch_size)
        with require_determinism(models, precision, reader):
            views = None
            while views is None:
                views = job.compute_views()
        return views


def _get_common_modality(models: Mapping[str, Model]) -> str:
    modalities = {view: model.modality for view, model in models.items()}
    if len(set(modalities.values())) > 1:
        raise ValueError(
            f"encoders must all have the same modality, got {modalities}. A TorchEncoder whose "
            "preprocess is a function of texts needs modality='text'."
        )
    return next(iter(modalities.values()))


class _MemoryStore:
    """One model's outputs in a job without a cache."""

    def __init__(self, row_count: int) -> None:
        self._row_count = row_count
        self._arrays: Outputs = {}

    def write_rows(self, rows: list[int], outputs: Outputs) -> None:
        for name, values in outputs.items():
            if name not in self._arrays:
                byte_count = self._row_count * values[0].nbytes
                check_result_fits(byte_count, "Set cache_dir to store it on disk.")
                self._arrays[name] = np.empty((self._row_count, values.shape[1]), np.float32)
            self._arrays[name][rows] = values

    def read_outputs(self, row_count: int) -> Outputs:
        return {name: array[:row_count] for name, array in self._arrays.items()}


@dataclass
class _Job:
    models: Mapping[str, Model]
    caches: Mapping[str, ModelCache]
    reader: SampleReader
    workers: Workers
    batch_size: int | None

    def compute_views(self) -> Views | None:
        """Return None if a cache returned stale rows. The next call then uses another variant."""
        with ExitStack() as stack:
            self._disk_stores = {
                view: stack.enter_context(closing(cache.open_store()))
                for view, cache in self.caches.items()
            }
            memory_stores = {view: _MemoryStore(len(self.reader)) for view in self.models}
            self._stores = self._disk_stores or memory_stores
            error = None
            try:
                if self.reader.modality == "image":
                    self._encode_images()
                else:
                    self._encode_texts()
            except UnreadableInputError as caught:
                error = caught
            row_count = len(self.reader) if error is None else error.row
            stores = self._disk_stores.items()
            is_valid = [self.caches[view].verify_hits(store, row_count) for view, store in stores]
            if not all(is_valid):
                return None
            if error is None:
                return self._read_views(row_count)
            if row_count and self.reader.modality == "image":
                error.finished = self._read_views(row_count)
            raise error

    def _encode_images(self) -> None:
        task_size = self.batch_size or self._get_task_length(len(self.reader))
        row_batches = list(itertools.batched(range(len(self.reader)), task_size))  # noqa: B911
        tasks = [self._read_images(rows) for rows in row_batches]
        self._run_tasks(tasks, list(map(len, row_batches)), "Encoding", "images")

    def _encode_texts(self) -> None:
        """Batch the texts by token count, separately for each model, since tokenizers differ."""
        texts = self.reader.texts
        for view, model in self.models.items():
            rows: Sequence[int] = range(len(texts))
            if store := self._disk_stores.get(view):
                rows = [row for row in rows if not store.look_up_row(row, self.reader.keys[row])]
            views = [view]
            items = []
            for block in itertools.batched(rows, _TEXTS_PER_TOKENIZER_CALL):  # noqa: B911
                token_counts = model.preprocessing.count_tokens([texts[row] for row in block])
                for row, token_count in zip(block, token_counts, strict=True):
                    items.append(Item(row, texts[row], views, token_count))
            # Longest first, so that an out-of-memory error occurs at the start of the job.
            items.sort(key=lambda item: -item.length)
            task_length = self._get_task_length(sum(item.length for item in items))
            tasks = split_into_batches(items, task_length, self.batch_size)
            self._run_tasks(tasks, list(map(len, tasks)), view, "texts")

    def _read_views(self, row_count: int) -> Views:
        """Return the first ``row_count`` rows of every view."""
        results = {view: store.read_outputs(row_count) for view, store in self._stores.items()}
        features = {view: outputs["features"] for view, outputs in results.items()}
        logits = [outputs["logits"] for outputs in results.values() if "logits" in outputs]
        return Views(features, logits=logits[0]) if logits else Views(features)

    def _get_task_length(self, total_length: int) -> int:
        return min(self.workers.task_length, math.ceil(total_length / self.workers.thread_count))

    def _run_tasks(self, tasks: Sequence[Task], sizes: list[int], title: str, unit: str) -> None:
        with (
            track_progress(sum(sizes), title, unit) as advance_progress,
            closing(self.workers.run_tasks(tasks)) as results,
        ):
            for result, size in zip(results, sizes, strict=True):
                for view, rows, outputs in result.outputs:
                    self._stores[view].write_rows(rows, outputs)
                if result.error is not None:
                    raise result.error
                advance_progress(size)

    def _read_images(self, rows: Sequence[int]) -> Iterator[Item | UnreadableInputError]:
        """Yield the images that miss some view's cache. They are read in the consuming thread."""
        for row in rows:
            try:
                item = self.reader.read_item(row)
            except UnreadableInputError as error:
                yield error
                return
            key = item.compute_key() if self.caches else b""
            hits = [view for view in self.caches if self._disk_stores[view].look_up_row(row, key)]
            if views := [view for view in self.models if view not in hits]:
                yield item._replace(views=views)
