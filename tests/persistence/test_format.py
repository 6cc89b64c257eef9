"""The format is complete and documented, and files of every version load."""

import re
import zipfile

import numpy as np
import pytest
from sklearn.base import BaseEstimator

from rashomon_rep import load, save
from rashomon_rep.neighbors import DaskBackend
from rashomon_rep.persistence import _schema as schema
from rashomon_rep.persistence._loading import upgrade_record
from tests.persistence.files import read_manifest
from tests.persistence.samples import (
    SAMPLE_DIRECTORY,
    compute_outputs,
    load_sample,
    make_tiny_model,
    read_inputs,
)
from tests.public_estimators import PUBLIC_ESTIMATORS

VERSIONS = range(1, schema.FORMAT_VERSION + 1)


def find_estimators(value):
    if isinstance(value, BaseEstimator):
        yield value
        yield from find_estimators(list(vars(value).values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_estimators(item)


def read_stored_names(paths):
    """Return the parameter and fitted-field names by type, after an upgrade."""
    names = {}
    for path in paths:
        manifest = read_manifest(path)
        for stored in manifest["objects"]:
            record = upgrade_record(stored, manifest["version"])
            type_names = names.setdefault(record["type"], set())
            type_names.update(
                record["parameters"], (f"{field}_" for field in record.get("fitted", ()))
            )
    return names


def test_every_public_estimator_has_a_layout():
    assert PUBLIC_ESTIMATORS - schema.TYPE_NAMES.keys() == {DaskBackend}


DERIVED_ATTRIBUTES = {"_search_rows", "_last_checked", "_saved_probes", "_retained_outputs"}


def test_no_fitted_attribute_is_missing_from_the_schema(samples):
    fitted_types = set()
    for estimator in find_estimators(list(samples.values())):
        name = schema.TYPE_NAMES[type(estimator)]
        state = (
            vars(estimator).keys() - estimator.get_params(deep=False).keys() - DERIVED_ATTRIBUTES
        )
        assert state <= set(schema.LAYOUTS[name].fields.values()), name
        fitted_types.update([name] if state else [])
    assert samples["unlabelled_detector"].evidence_.corrections_
    assert fitted_types == {name for name, layout in schema.LAYOUTS.items() if layout.fields}


def test_manual_lists_every_type_and_field():
    page = (SAMPLE_DIRECTORY.parents[1] / "docs" / "formats.md").read_text(encoding="utf-8")
    documented = {}
    for types, fields in re.findall(r"^\| (`[A-Z].*?) \| (.*?) \|$", page, re.MULTILINE):
        for name in re.findall(r"`(\w+)`", types):
            documented[name] = set(re.findall(r"`(\w+)`", fields))
    assert documented == {name: set(layout.fields) for name, layout in schema.LAYOUTS.items()}


def test_file_has_no_module_names_and_loads_in_numpy(samples, data, path):
    for estimator in samples.values():
        save(estimator, path)
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
            assert not re.search(rb'rashomon_rep\.|sklearn|"_', archive.read("manifest.json"))
    save(samples["scorer"], path)
    member = read_manifest(path)["objects"][-1]["fitted"]["pool"]["b"]["rows"]
    rows = data[0][0]["b"]
    with np.load(path) as arrays:
        unit_rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        np.testing.assert_allclose(arrays[member], unit_rows, atol=1e-6)


def test_stored_names_match_the_current_version_samples(samples, tmp_path):
    directory = SAMPLE_DIRECTORY / f"format_{schema.FORMAT_VERSION}"
    for name, estimator in samples.items():
        save(estimator, tmp_path / name)
    save(
        load(directory / "encoder.rashomon", torch_models=[(make_tiny_model(), None)]),
        tmp_path / "encoder",
    )
    current = read_stored_names(tmp_path.iterdir())
    released = read_stored_names(directory.glob("*.rashomon"))
    assert current == released
    assert current.keys() == schema.LAYOUTS.keys()


@pytest.mark.parametrize("version", VERSIONS[:-1])
def test_upgraded_records_have_every_current_parameter_and_field(version):
    upgraded = read_stored_names((SAMPLE_DIRECTORY / f"format_{version}").glob("*.rashomon"))
    current = read_stored_names(
        (SAMPLE_DIRECTORY / f"format_{schema.FORMAT_VERSION}").glob("*.rashomon")
    )
    assert upgraded == {name: current[name] for name in upgraded}


@pytest.mark.parametrize("version", VERSIONS)
def test_sample_files_reproduce_recorded_outputs(version):
    directory = SAMPLE_DIRECTORY / f"format_{version}"
    X, labels, _ = read_inputs(directory)
    with np.load(directory / "expected.npz") as expected:
        outputs = {
            name: compute_outputs(load_sample(directory / f"{name}.rashomon"), X, labels)
            for name in {key.split(".")[0] for key in expected}
        }
        for key, values in expected.items():
            name, method = key.split(".")
            result = outputs[name][method]
            if values.dtype.kind == "f":
                np.testing.assert_allclose(result, values, rtol=1e-4, atol=1e-5, err_msg=key)
            else:
                assert result.tolist() == values.tolist(), key


@pytest.mark.parametrize("version", VERSIONS)
def test_sample_encoder_loads_with_its_weights(version):
    directory = SAMPLE_DIRECTORY / f"format_{version}"
    encoder = load(directory / "encoder.rashomon", torch_models=[(make_tiny_model(), None)])
    torch_encoder = encoder.encoders["own"]
    pretrained_encoder = encoder.encoders["other"]
    assert (encoder.batch_size, torch_encoder.head, pretrained_encoder.spec.revision) == (
        4,
        "0",
        "v1",
    )
    np.testing.assert_equal(
        torch_encoder.model[0].weight.detach().numpy(), read_inputs(directory)[2]
    )
