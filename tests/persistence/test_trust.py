"""Restrictions on the code that load may run, and on the types that save accepts."""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from rashomon_rep import (
    AgreementTemperatureScaler,
    DisagreementRegressor,
    NeighborhoodAgreement,
    SavedFileError,
    load,
    save,
)
from rashomon_rep.encoders import (
    MultiViewEncoder,
    TorchEncoder,
    get_encoder,
    register_encoder,
    registry,
)
from rashomon_rep.neighbors import NumpyBackend
from tests.encoders.samples import Net, make_photos, to_tensor
from tests.persistence.files import read_manifest, rewrite_archive
from tests.persistence.samples import CLASSES, make_small_network

CALLS = []


def record_call(rows=None):
    CALLS.append(1)
    return rows


class CallsOnUnpickling:
    def __reduce__(self):
        return record_call, ()


class CustomBackend(NumpyBackend):
    pass


class CustomScorer(NeighborhoodAgreement):
    pass


def get_required_trust(path):
    with pytest.raises(SavedFileError, match="If you trust its author") as caught:
        load(path)
    return [name.strip(" '") for name in str(caught.value).rpartition("[")[2][:-2].split(",")]


@pytest.mark.parametrize(
    ("estimator", "required"),
    [
        (DisagreementRegressor(regressor=RandomForestRegressor(2)), "Tree"),
        (NeighborhoodAgreement(5, backend=CustomBackend()), "CustomBackend"),
        (make_pipeline(NeighborhoodAgreement(5), FunctionTransformer(record_call)), "record_call"),
    ],
)
def test_third_party_types_load_only_when_trusted(estimator, required, data, path):
    pool = data[0][0]
    save(estimator.fit(pool), path)
    trusted = get_required_trust(path)
    assert [name.rpartition(".")[2] for name in trusted] == [required]
    np.testing.assert_equal(load(path, trusted=trusted).transform(pool), estimator.transform(pool))
    with pytest.raises(TypeError, match="list of names"):
        load(path, trusted=True)


def test_remote_code_model_loads_only_when_trusted(path):
    encoder = get_encoder("hf:someone/model", trust_remote_code=True)
    save(MultiViewEncoder({"view": encoder}), path)
    assert get_required_trust(path) == ["hf:someone/model"]
    assert load(path, trusted=["hf:someone/model"]).encoders["view"].spec == encoder.spec


@pytest.mark.parametrize("path_type", [str, Path])
def test_cache_dir_is_loaded_only_when_trusted(path_type, path, tmp_path):
    cache_dir = path_type(tmp_path / "cache")
    member = get_encoder("resnet18", cache_dir=cache_dir)
    save(MultiViewEncoder({"view": member}, cache_dir=cache_dir), path)
    for trusted, expected in [([], None), ([str(tmp_path)], None), ([str(cache_dir)], cache_dir)]:
        loaded = load(path, trusted=trusted)
        assert loaded.cache_dir == loaded.encoders["view"].cache_dir == expected


@pytest.mark.parametrize("missing", ["function", "module"])
def test_a_trusted_function_that_cannot_be_imported_is_named(missing, data, path, monkeypatch):
    pipeline = make_pipeline(NeighborhoodAgreement(5), FunctionTransformer(record_call))
    save(pipeline.fit(data[0][0]), path)
    if missing == "function":
        monkeypatch.delitem(globals(), "record_call")
    else:
        monkeypatch.setitem(sys.modules, __name__, None)
    with pytest.raises(SavedFileError, match=r"^The trusted .*record_call cannot be imported"):
        load(path, trusted=[f"{__name__}.record_call"])


def test_load_never_unpickles(samples, path):
    CALLS.clear()
    path.write_bytes(pickle.dumps(CallsOnUnpickling()))
    with pytest.raises(SavedFileError, match="Open a pickle with"):
        load(path)

    save(samples["prototype_score"], path)
    manifest, pickled = read_manifest(path), io.BytesIO()
    np.save(pickled, np.array([CallsOnUnpickling()]))
    member = manifest["objects"][-1]["fitted"]["prototypes"]["array"]
    rewrite_archive(path, manifest, **{member: pickled.getvalue()})
    with pytest.raises(SavedFileError, match="allow_pickle"):
        load(path)
    assert not CALLS


def test_a_file_names_only_the_types_and_fields_of_the_schema(samples, path):
    save(samples["prototype_score"], path)
    manifest = read_manifest(path)
    manifest["objects"][-1]["fitted"]["score_samples"] = "replaced"
    rewrite_archive(path, manifest)
    assert callable(load(path).score_samples)
    manifest["objects"][-1]["type"] = f"{__name__}.CustomScorer"
    rewrite_archive(path, manifest)
    with pytest.raises(SavedFileError, match="CustomScorer"):
        load(path)


def test_unsupported_estimator_raises_and_preserves_the_existing_file(samples, data, path):
    pool, (X, y) = data[0][0], data[1]
    scaler = AgreementTemperatureScaler(reference=pool, classes=CLASSES, n_neighbors_grid=[5])
    wrapped = TransformedTargetRegressor(make_small_network())
    with_lambda = make_pipeline(FunctionTransformer(lambda rows: rows), Ridge())
    save(samples["scorer"], path)
    original = path.read_bytes()
    for estimator, message in [
        (GridSearchCV(scaler, {"link": ["direct"]}, cv=2).fit(X, y), "save best_estimator_"),
        (DisagreementRegressor(regressor=wrapped).fit(pool), "NeuralRegressor inside a Transf"),
        (DisagreementRegressor(regressor=with_lambda).fit(pool), "not a lambda"),
        (CustomScorer(5).fit(pool), "subclass of NeighborhoodAgreement"),
    ]:
        with pytest.raises(TypeError, match=message):
            save(estimator, path)
        assert list(path.parent.iterdir()) == [path]
        assert path.read_bytes() == original


def test_registered_encoder_names_are_saved_as_specs(round_trip, tmp_path, monkeypatch, path):
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_specs", dict(registry._specs))
        spec = register_encoder("mine", "dinov2-small", revision="v2")
        save(MultiViewEncoder(["mine", "resnet18"], cache_dir=tmp_path, client=object()), path)
    loaded = load(path)
    assert list(loaded.encoders) == ["mine", "resnet18"]
    assert loaded.encoders["mine"].spec == spec
    assert loaded.client is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_weights_are_saved_and_loaded_into_torch_models(dtype, path):
    images, labels = make_photos(30), np.arange(30) % 3
    encoder = MultiViewEncoder(
        {
            "own": TorchEncoder(Net(1).to(dtype), to_tensor, head="fc"),
            "other": TorchEncoder(Net(2), to_tensor, output="features"),
        }
    )
    scaler = AgreementTemperatureScaler(reference=encoder.transform(images[:15]))
    pipeline = make_pipeline(encoder, scaler).fit(images[15:], labels[15:])
    save(pipeline, path)
    with pytest.raises(SavedFileError, match=r"2 torch model.*'Net'.*torch_models="):
        load(path)
    with pytest.raises(SavedFileError, match="Net do not fit the Linear"):
        load(path, torch_models=[(torch.nn.Linear(2, 2), to_tensor)] * 2)
    with pytest.raises(TypeError, match="pairs"):
        load(path, torch_models=(Net(), to_tensor))

    untrained = Net(3)
    loaded = load(path, torch_models=[(Net(3).to(dtype), to_tensor), (untrained, to_tensor)])
    np.testing.assert_equal(loaded.predict_proba(images), pipeline.predict_proba(images))
    assert torch.equal(untrained.fc.weight, Net(3).fc.weight)
