"""A file's memory use is bounded by its size, and its stored sizes must agree."""

import io
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest

from rashomon_rep import SavedFileError, load, save
from rashomon_rep.metrics import PrototypeScore
from rashomon_rep.persistence import _schema as schema
from tests.persistence.files import read_manifest, rewrite_archive
from tests.persistence.samples import load_sample


def to_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def find_fields(manifest, type_name):
    return next(record for record in manifest["objects"] if record["type"] == type_name)["fitted"]


def test_a_compressed_member_is_never_read(samples, path, monkeypatch):
    save(samples["scorer"], path)
    rewrite_archive(path, read_manifest(path), zipfile.ZIP_DEFLATED)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(SavedFileError, match="must be uncompressed"):
        load(path)


@pytest.mark.parametrize("wrap", [list, lambda values: {"items": values}], ids=["list", "items"])
def test_repeated_references_share_one_array(wrap, path, rng):
    save(PrototypeScore().fit(rng.normal(size=(128, 1024)), np.arange(128)), path)
    manifest = read_manifest(path)
    manifest["root"] = wrap([find_fields(manifest, "PrototypeScore")["prototypes"]] * 100)
    rewrite_archive(path, manifest)
    tracemalloc.start()
    try:
        arrays = load(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [array.shape for array in arrays] == [(128, 1024)] * 100
    assert peak_bytes < 4 * path.stat().st_size


def test_an_array_header_cannot_declare_more_than_its_member_holds(samples, path):
    save(samples["prototype_score"], path)
    manifest = read_manifest(path)
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, description)
    member = find_fields(manifest, "PrototypeScore")["prototypes"]["array"]
    rewrite_archive(path, manifest, **{member: header.getvalue()})
    with pytest.raises(SavedFileError, match="but has 0 bytes"):
        load(path)


@pytest.mark.parametrize(
    ("sample", "type_name", "field", "value"),
    [
        ("scorer", "NeighborhoodAgreement", "n_samples_fit", 81),
        ("scorer", "NeighborhoodAgreement", "n_samples_fit", 79),
        ("scorer", "NeighborhoodAgreement", "view_names", ["a", "b", "d"]),
        ("detector", "DetectorEvidence", "noise", np.ones(79)),
        ("detector", "DetectorEvidence", "columns", np.full((80, 1), 4)),
        ("detector", "DetectorEvidence", "frequencies", np.ones(1)),
        ("monitored_detector", "DetectorFeedback", "original_count", 79),
        ("monitored_detector", "DetectorFeedback", "next_position", 84),
        ("monitored_detector", "DetectorFeedback", "rows", {"dict": []}),
        ("monitored_detector", "FailureDetector", "feedback", None),
        ("monitored_detector", "FailureDetector", "calibration_rows", {"object": 0}),
        ("calibrator", "ClassModel", "probes", {"dict": [["unknown", None]]}),
        ("text_classifier", "InputReader", "output_kind", "other"),
        ("text_classifier", "StoredInputs", "offsets", np.arange(84)[::-1]),
        ("prototype_score", "PrototypeScore", "n_features_in", 7),
        ("trust_score", "TrustScore", "centre", np.ones(1)),
        ("trust_score", "TrustScore", "class_starts", np.array([0, 10, 20, 30, 40])),
    ],
)
def test_inconsistent_sizes_are_rejected(sample, type_name, field, value, samples, path):
    save(samples[sample], path)
    manifest = read_manifest(path)
    is_array = isinstance(value, np.ndarray)
    find_fields(manifest, type_name)[field] = {"array": "new.npy"} if is_array else value
    rewrite_archive(path, manifest, **{"new.npy": to_npy(value)})
    with pytest.raises(SavedFileError, match="must"):
        load_sample(path)


def find_array_references(value):
    if isinstance(value, dict) and "array" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_array_references(item)


@pytest.mark.parametrize(
    ("sample", "type_name"),
    [
        ("calibrator", "NeighborhoodCalibrator"),
        ("calibrator", "ClassModel"),
        ("calibrator", "DetectorEvidence"),
        ("monitored_detector", "DetectorOodModel"),
        ("monitored_detector", "DetectorCalibrationRows"),
        ("monitored_detector", "DetectorFeedback"),
        ("table_classifier", "InputReader"),
        ("table_classifier", "FeatureProjection"),
        ("text_classifier", "StoredInputs"),
    ],
)
def test_every_truncated_array_is_rejected(sample, type_name, samples, path):
    save(samples[sample], path)
    manifest = read_manifest(path)
    references = list(find_array_references(find_fields(manifest, type_name)))
    assert references
    with np.load(path) as archive:
        arrays = [archive[reference["array"]] for reference in references]
    for reference, array in zip(references, arrays, strict=True):
        member, reference["array"] = reference["array"], "new.npy"
        for axis in range(array.ndim):
            rewrite_archive(path, manifest, **{"new.npy": to_npy(np.delete(array, -1, axis))})
            with pytest.raises(SavedFileError, match="ValueError"):
                load_sample(path)
        reference["array"] = member


@pytest.mark.parametrize("value", [-2, 10**6, 0.5])
@pytest.mark.parametrize(
    ("type_name", "field"),
    [
        *(
            ("DetectorCalibrationRows", f)
            for f in ["neighbor_ids", "scored_ids", "columns", "targets"]
        ),
        *(("DetectorFeedback", field) for field in ["columns", "positions", "pool_positions"]),
    ],
)
def test_invalid_indices_are_rejected(type_name, field, value, samples, path):
    save(samples["monitored_detector"], path)
    manifest = read_manifest(path)
    reference = find_fields(manifest, type_name)[field]
    with np.load(path) as archive:
        indices = archive[reference["array"]].astype(type(value))
    indices.flat[-1] = value
    reference["array"] = "new.npy"
    rewrite_archive(path, manifest, **{"new.npy": to_npy(indices)})
    with pytest.raises(SavedFileError, match=f"{field} of a {type_name} must be integers"):
        load(path)


def test_save_and_load_enforce_the_manifest_limit(samples, path, monkeypatch):
    save(samples["scorer"], path)
    monkeypatch.setattr(schema, "MAX_MANIFEST_BYTES", 100)
    with pytest.raises(ValueError, match="limit of 100"):
        save(samples["scorer"], path)
    with pytest.raises(SavedFileError, match="limit of 100"):
        load(path)


def test_a_full_disk_is_reported_before_the_copy(samples, path, monkeypatch):
    save(samples["scorer"], path)
    usage = shutil.disk_usage(path.parent)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: usage)
    monkeypatch.setattr("rashomon_rep.persistence._archive.get_working_bytes", lambda: 8)
    with pytest.raises(SavedFileError, match=r"has 10 free\. Set TMPDIR"):
        load(path)


def test_a_file_name_of_the_maximum_length(samples, tmp_path):
    path = tmp_path / ("a" * 255)
    save(samples["scorer"], path)
    assert load(path).n_samples_fit_ == 80
