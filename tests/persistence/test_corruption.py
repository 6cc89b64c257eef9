"""Interrupted saves, and corrupted files."""

import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from rashomon_rep import NeighborhoodAgreement, SavedFileError, config_context, load, save
from tests.persistence.files import read_manifest, rewrite_archive
from tests.persistence.samples import compute_outputs
from tests.synthetic import make_views

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes and links")


def corrupt_bytes(content, rng):
    """Return the content with one random corruption. Zip metadata is near the two ends."""
    offset_near_end = int(rng.integers(-400, 200)) % len(content)
    offset = offset_near_end if rng.random() < 0.5 else int(rng.integers(len(content)))
    head, tail, length = content[:offset], content[offset:], int(rng.integers(1, 100))
    variants = [
        head,
        head + bytes([tail[0] ^ (1 << rng.integers(8))]) + tail[1:],
        head + rng.bytes(length) + tail,
        head + tail[length:],
        head + bytes(len(tail[:length])) + tail[length:],
        content + rng.bytes(length),
    ]
    variant = variants[rng.integers(len(variants))]
    return variant if variant != content else corrupt_bytes(content, rng)


def test_any_corruption_raises_saved_file_error(samples, path, rng):
    for estimator in samples.values():
        save(estimator, path)
        content = path.read_bytes()
        for corrupted in [b"", content[:10], *(corrupt_bytes(content, rng) for _ in range(150))]:
            path.write_bytes(corrupted)
            with pytest.raises(SavedFileError, match=rf"{path.name}.*altered.*save it again"):
                load(path)


def test_without_verify_corruption_raises_or_has_no_effect(samples, data, path, rng):
    estimator = samples["scorer"]
    save(estimator, path)
    content, error_count = path.read_bytes(), 0
    for _ in range(400):
        path.write_bytes(corrupt_bytes(content, rng))
        try:
            loaded = load(path, verify=False)
        except SavedFileError:
            error_count += 1
        else:
            np.testing.assert_equal(
                compute_outputs(loaded, *data[2]), compute_outputs(estimator, *data[2])
            )
    assert error_count > 300


def test_newer_format_version_raises(samples, path):
    save(samples["scorer"], path)
    version = read_manifest(path)["version"] + 1
    rewrite_archive(path, {"format": "rashomon_rep", "version": version})
    with pytest.raises(SavedFileError, match=f"newer.*version {version}.*Upgrade"):
        load(path)


def test_pool_view_with_invalid_length_or_dtype_raises(samples, path, tmp_path):
    save(samples["scorer"], path)
    manifest = read_manifest(path)
    member = manifest["objects"][-1]["fitted"]["pool"]["a"]["rows"]
    for rows, message in [(np.ones((3, 6), "f4"), "length"), (np.ones((80, 6)), "float32")]:
        np.save(tmp_path / "rows.npy", rows)
        rewrite_archive(path, manifest, **{member: (tmp_path / "rows.npy").read_bytes()})
        with pytest.raises(SavedFileError, match=message):
            load(path)


@pytest.mark.parametrize("working_memory", [512, 1], ids=["in memory", "out of core"])
def test_overwriting_the_file_in_place_does_not_affect_a_loaded_pool(working_memory, path):
    X, _ = make_views(1100, {"a": 64, "b": 64})
    scorer = NeighborhoodAgreement(5).fit(X[:1000])
    save(scorer, path)
    with config_context(working_memory=working_memory):
        loaded = load(path)
    expected = scorer.score_samples(X[1000:])
    for content in (bytes(path.stat().st_size), b""):
        path.write_bytes(content)
        np.testing.assert_array_equal(loaded.score_samples(X[1000:]), expected)
    assert list(path.parent.iterdir()) == [path]


def test_missing_file_raises_file_not_found(path):
    with pytest.raises(FileNotFoundError):
        load(path)


def test_kill_during_save_preserves_the_existing_file(samples, path, tmp_path):
    save(samples["scorer"], path)
    save(samples["detector"], tmp_path / "next")
    original = path.read_bytes()
    code = """
import sys, rashomon_rep
detector = rashomon_rep.load(sys.argv[1])
def block_until_killed(rows):
    print("writing", flush=True)
    sys.stdin.read()
detector.evidence_._pool.indexes["c"].take = block_until_killed
rashomon_rep.save(detector, sys.argv[2])
"""
    command = [sys.executable, "-c", code, tmp_path / "next", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline().strip() == b"writing"
        child.kill()
        child.wait()
    (temporary_path,) = tmp_path.glob(".*.draft")
    assert temporary_path.stat().st_size > 0
    assert path.read_bytes() == original
    with pytest.raises(SavedFileError):
        load(temporary_path)


@posix_only
def test_overwriting_preserves_file_mode_and_symlink(samples, path, tmp_path):
    save(samples["scorer"], path)
    path.chmod(0o600)
    link = tmp_path / "current"
    link.symlink_to(path)
    save(samples["detector"], link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert type(load(path)) is type(samples["detector"])
