"""The sample cache of every format still gives cache hits."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from rashomon_rep.encoders._cache import migration
from tests.encoders.cache_samples import (
    CACHE_DIRECTORY,
    IMAGES,
    TEXTS,
    make_image_encoder,
    make_text_encoder,
    to_pixels,
)
from tests.encoders.samples import (
    assert_cache_matches_uncached,
    assert_same_views,
    read_files,
    record_batch_sizes,
)


@pytest.fixture
def v2_directory(cache_directory):
    return shutil.copytree(CACHE_DIRECTORY / "v2", cache_directory / "v2")


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize(
    ("make_encoder", "X"), [(make_image_encoder, IMAGES), (make_text_encoder, TEXTS)]
)
def test_every_sample_row_is_reused(version, make_encoder, X, cache_directory, embedded_rows):
    shutil.copytree(CACHE_DIRECTORY / version, cache_directory / version)
    old_files = read_files(cache_directory / "v2")
    encoder = make_encoder(cache_dir=cache_directory)
    encoder.transform(X[:40])
    views = encoder.transform(X)
    assert not embedded_rows
    assert read_files(cache_directory / "v2") == old_files
    assert_same_views(views, make_encoder().transform(X))


def test_at_most_32_rows_are_embedded_again(v2_directory, cache_directory):
    encoder = make_text_encoder(cache_dir=cache_directory)
    batch_sizes = record_batch_sizes(encoder.model)
    encoder.transform(TEXTS)
    # The determinism check, the probes, the migration and the hits.
    assert sum(batch_sizes) <= 2 + 4 + 32 + 4


@pytest.mark.parametrize(
    ("encoder", "X"),
    [
        (make_image_encoder(lambda image: 1.01 * to_pixels(image)), IMAGES),
        (make_image_encoder(output="features"), IMAGES),
        (make_image_encoder(cache_version=1), IMAGES),
        # Only the longest text differs.
        (make_text_encoder(max_length=20), TEXTS),
    ],
)
def test_rows_of_another_model_are_not_copied(
    encoder, X, v2_directory, cache_directory, embedded_rows
):
    assert_cache_matches_uncached(encoder, X, cache_directory)
    assert len(embedded_rows) == 2 * len(X)


def test_mismatched_directory_is_not_verified_twice(v2_directory, cache_directory, monkeypatch):
    encoder = make_text_encoder(max_length=3, cache_dir=cache_directory)
    encoder.transform(TEXTS[:5])
    paths, connect = [], migration._connect_read_only
    monkeypatch.setattr(
        migration, "_connect_read_only", lambda path: paths.append(path) or connect(path)
    )
    encoder.transform(TEXTS)
    # The images' directory has none of these inputs, so no result is recorded for it.
    assert len(paths) == 1


def test_corrupted_rows_are_embedded_again(v2_directory, cache_directory, embedded_rows):
    for path in v2_directory.glob("*/rows.sqlite"):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE rows SET record = zeroblob(80) WHERE rowid <= 2")
    (v2_directory / "other").mkdir()
    (v2_directory / "other" / "rows.sqlite").write_bytes(b"not a database" * 100)
    assert_cache_matches_uncached(make_image_encoder(), IMAGES, cache_directory)
    assert len(embedded_rows) == 2 + len(IMAGES)


def test_hot_journal_is_rolled_back_in_a_temporary_copy(v2_directory, tmp_path, embedded_rows):
    killed = tmp_path / "killed"
    for path in v2_directory.glob("*/rows.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            # A small page cache makes SQLite write uncommitted pages to the file.
            database.execute("PRAGMA cache_size = 1")
            database.execute("UPDATE rows SET record = zeroblob(10000)")
            shutil.copytree(path.parent, killed / "v2" / path.parent.name)
    old_files = read_files(killed / "v2")
    assert len(old_files) == 4
    make_image_encoder(cache_dir=killed).transform(IMAGES)
    assert not embedded_rows
    assert read_files(killed / "v2") == old_files
