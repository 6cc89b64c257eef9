"""Chooses the variant of a model key whose stored rows match the model's behavior."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from rashomon_rep._utils import FilePath
from rashomon_rep.encoders import probes
from rashomon_rep.encoders._cache.key import compute_model_key
from rashomon_rep.encoders._cache.migration import migrate_rows
from rashomon_rep.encoders._cache.store import DiskStore, parse_row
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.precision import ReducedFormats, get_tolerance
from rashomon_rep.encoders.tasks import SampleReader
from rashomon_rep.encoders.types import RowOutputs

FORMAT_VERSION = 3
_PROBES_KEY = b"probes"
_MAX_BATCH_ROWS = 4


class ModelCache:
    """One model's part of the cache for one job: ``cache_dir/v3/KEY/``."""

    def __init__(
        self,
        cache_dir: FilePath,
        model: Model,
        precision: str,
        formats: ReducedFormats,
        cache_versions: list[str],
        reader: SampleReader,
    ) -> None:
        self._cache_dir = Path(cache_dir).expanduser().absolute()
        key = compute_model_key(model, sorted(formats), cache_versions)
        self._directory = self._cache_dir / f"v{FORMAT_VERSION}" / key
        self._model = model
        self._precision = precision
        self._reader = reader
        self._tolerance = get_tolerance(formats)
        # A cache_version invalidates earlier rows, and format 2 has no cache_version.
        self._can_migrate = not cache_versions
        self._stale_directories: set[Path] = set()

    def open_store(self) -> DiskStore:
        """Return the newest variant whose probes match, or a new one. The caller closes it."""
        for directory in self._list_variants():
            with ExitStack() as cleanup:
                store = DiskStore(directory, len(self._reader))
                cleanup.callback(store.close)
                if (probe_rows := self._match_probes(store)) is None:
                    continue
                if self._can_migrate:
                    widths = probes.get_widths(next(filter(None, probe_rows), None))
                    migrate_rows(self._cache_dir, store, self._reader, self._measure_error, widths)
                cleanup.pop_all()
                break
        return store

    def verify_hits(self, store: DiskStore, row_count: int) -> bool:
        """Embed the first, middle, last and longest hit again, and return whether they match.

        If they do not, the job's new rows are removed, and ``open_store`` skips this variant.
        """
        hits = store.list_hits()
        if not len(hits := hits[hits < row_count]):
            return True
        indices = [0, len(hits) // 2, -1, int(self._reader.sizes[hits].argmax())]
        if self._measure_error(np.unique(hits[indices]).tolist(), store.read_body) <= 1:
            return True
        store.delete_written_rows()
        self._stale_directories.add(store.directory)
        return False

    def _measure_error(self, rows: list[int], read_body: Callable[[bytes], bytes | None]) -> float:
        """Embed these rows of the job again. An error above 1 means that the stored rows differ."""
        items = []
        stored = []
        for item in map(self._reader.read_item, rows):
            # The key is computed again, since a file may have changed during the job.
            if (body := read_body(item.compute_key())) is not None:
                items.append(item)
                stored.append(parse_row(body))
        embed = partial(probes.embed_samples, self._model, self._precision)
        # Batches of one row never exceed the user's batch_size.
        actual = [embed([item.decode_content()])[0] for item in items]
        error = probes.compute_error(actual, stored)
        batch_error = 0.0
        if error > self._tolerance:
            # With dynamic quantization or its own autocast, a model depends more on the batch.
            with suppress(RuntimeError, ValueError):
                batched = embed(item.decode_content() for item in items[:_MAX_BATCH_ROWS])
                batch_error = probes.compute_error(batched, actual[:_MAX_BATCH_ROWS])
        return error / (self._tolerance + 3 * min(batch_error, 0.02))

    def _list_variants(self) -> Iterator[Path]:
        """Yield the existing variants, newest first, followed by an infinite series of new ones."""
        names = [path.name for path in self._directory.glob("*")]
        numbers = sorted((int(name) for name in names if name.isdecimal()), reverse=True)
        for number in itertools.chain(numbers, itertools.count(max(numbers, default=-1) + 1)):
            if (directory := self._directory / str(number)) not in self._stale_directories:
                yield directory

    def _match_probes(self, store: DiskStore) -> list[RowOutputs | None] | None:
        """Return the model's probe outputs if they match the variant's, and otherwise None."""
        body = store.read_body(_PROBES_KEY, "metadata")
        if body is None:
            if store.is_empty():
                image = getattr(self._reader.decode_first_sample(), "image", None)
                size = probes.choose_probe_size(self._model, self._precision, image and image.size)
                rows = probes.run_probes(self._model, self._precision, size)
                content = json.dumps({"image_size": size, "rows": rows}, default=np.ndarray.tolist)
                store.add_metadata(_PROBES_KEY, content.encode())
            # Another process may have stored its probes first. Rows without probes are unusable.
            if (body := store.read_body(_PROBES_KEY, "metadata")) is None:
                return None
        stored = json.loads(body)
        expected = [
            row and {name: np.array(values, np.float32) for name, values in row.items()}
            for row in stored["rows"]
        ]
        image_size = stored["image_size"] and tuple(stored["image_size"])
        actual = probes.run_probes(self._model, self._precision, image_size)
        return actual if probes.compute_error(actual, expected) <= self._tolerance else None
