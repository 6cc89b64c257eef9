import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union

from rashomon_rep.agreement import NeighborhoodAgreement
from rashomon_rep.calibration import AgreementTemperatureScaler
from rashomon_rep.encoders import (
    MultiViewEncoder,
    TorchEncoder,
    get_encoder,
    list_images,
    providers,
)
from rashomon_rep.encoders.model import BatchRunner
from rashomon_rep.regression import DisagreementRegressor
from tests.encoders.samples import (
    TEXTS,
    Net,
    assert_close,
    compute_cosines,
    make_photos,
    record_batch_sizes,
    to_tensor,
)


@pytest.fixture(scope="module")
def members(timm_directory, vit_directory):
    return {
        "resnet": get_encoder(f"timm:{timm_directory}"),
        "vit": get_encoder(f"hf:{vit_directory}"),
        "own": TorchEncoder(Net(), to_tensor),
    }


@pytest.mark.parametrize("batch_size", [None, 1, np.int64(3), 100])
def test_batched_rows_match_single_image_embeddings(members, images, batch_size):
    order = np.random.default_rng(0).integers(len(images), size=14)
    views = MultiViewEncoder(members, batch_size=batch_size).transform([images[i] for i in order])
    assert views.names == ("own", "resnet", "vit", "logits")
    for row, image in enumerate(order):
        own = members["own"].transform([images[image]])
        single_outputs = {
            name: members[name].transform([images[image]]) for name in ("resnet", "vit")
        }
        for name, expected in (
            single_outputs | {"own": own["features"], "logits": own["logits"]}
        ).items():
            assert_close(views[name][row], expected[0])


def test_each_image_is_decoded_once(members, paths, monkeypatch):
    MultiViewEncoder(members).transform(paths[:1])  # Runs the determinism check.
    opened, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *a, **k: opened.append(1) or original(*a, **k))
    MultiViewEncoder(members).transform(paths)
    assert len(opened) == len(paths)


def test_in_place_preprocess_does_not_affect_other_views(members, images):
    def fill_black(image):
        image.paste("black", (0, 0, *image.size))
        return to_tensor(image)

    expected = members["vit"].transform(images)
    encoder = MultiViewEncoder({"own": TorchEncoder(Net(), fill_black), "vit": members["vit"]})
    assert_close(encoder.transform(images)["vit"], expected)
    assert np.asarray(images[0]).any()


@pytest.mark.parametrize("batch_size", [None, 7])
def test_texts_are_batched_by_length(rng, bert_directory, batch_size, monkeypatch):
    masks, run = [], BatchRunner.run_batch

    def record_call(self, batch):
        masks.append(batch.inputs["attention_mask"])
        return run(self, batch)

    encoder = get_encoder(f"hf:{bert_directory}", batch_size=batch_size, device="cpu")
    encoder.transform(["cat"])  # Runs the determinism check.
    monkeypatch.setattr(BatchRunner, "run_batch", record_call)
    texts = ["cat " * count for count in rng.integers(46, size=300)]
    encoder.transform(texts)
    assert sum(map(len, masks)) == len(texts)
    assert all(len(mask) <= 7 if batch_size else mask.numel() <= 384 for mask in masks)
    assert torch.cat([mask.flatten() for mask in masks]).float().mean() > 0.85


def test_text_embeddings_are_in_input_order(bert_directory):
    encoder = MultiViewEncoder({"a": f"hf:{bert_directory}"}, batch_size=2)
    assert_close(encoder.transform(TEXTS)["a"], [encoder.transform([t])["a"][0] for t in TEXTS])


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")]
)
def test_batch_is_halved_after_out_of_memory_error(images, error):
    model, max_rows = Net(), 2
    encoder = TorchEncoder(model, to_tensor, batch_size=8)
    expected = encoder.transform(images * 2)
    sizes = record_batch_sizes(model)

    def raise_if_too_large(module, inputs):
        if len(inputs[0]) > max_rows:
            raise error

    model.register_forward_pre_hook(raise_if_too_large)
    assert_close(encoder.transform(images * 2)["logits"], expected["logits"])
    assert sizes == [8, 4] + [2] * 11
    max_rows = 0
    with pytest.raises(type(error)):
        encoder.transform(images)


def test_half_precision_is_opt_in_and_close_to_float32(members, images):
    float32_views = MultiViewEncoder(members).transform(images[:2])
    half = MultiViewEncoder(members, precision="bfloat16").transform(images[:2])
    with torch.autocast("cpu"):
        inside_autocast = MultiViewEncoder(members).transform(images[:2])
    for name, values in float32_views.items():
        assert half[name].dtype == np.float32
        assert 0.99 < compute_cosines(half[name], values).min() < 1 - 1e-8
        np.testing.assert_array_equal(inside_autocast[name], values)


def test_float16_overflow_raises(images):
    model = Net()
    model.scale = 1e9
    with pytest.raises(ValueError, match=r"row 0 contains NaN or infinity.*bfloat16"):
        TorchEncoder(model, to_tensor, precision="float16").transform(images[:1])


def test_thread_counts_are_restored(members, images):
    def get_default_thread_count():
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(torch.get_num_threads).result()

    before = (torch.get_num_threads(), get_default_thread_count(), threading.active_count())
    MultiViewEncoder(members).transform(images)
    with pytest.raises(OSError, match="absent"):
        MultiViewEncoder(members).transform([*images, "absent.png", *images])
    assert (torch.get_num_threads(), get_default_thread_count(), threading.active_count()) == before


def test_weights_load_once_and_are_not_pickled(timm_directory, images, monkeypatch):
    loads, load = [], providers.load_model
    monkeypatch.setattr(providers, "load_model", lambda *key: loads.append(1) or load(*key))
    for encoder in (
        get_encoder(f"timm:{timm_directory}"),
        MultiViewEncoder([f"timm:{timm_directory}"]),
    ):
        loads.clear()
        encoder.fit(images)
        assert not loads
        clone(encoder).transform(images[:1])
        encoder.transform(images[:1])
        assert len(loads) == 1
        assert len(pickle.dumps(encoder)) < 2000
        assert len(pickle.loads(pickle.dumps(encoder)).transform(images)) == len(images)


def test_html_repr_does_not_load_the_model(vit_directory):
    encoder = get_encoder(f"hf:{vit_directory}")
    for estimator in (encoder, make_pipeline(encoder), make_union(encoder)):
        assert "PretrainedEncoder" in estimator._repr_html_()
    assert not encoder._models
    assert len(encoder.get_feature_names_out()) == 16


def test_sentence_transformer_is_accepted_as_a_member(bert_directory):
    model = SentenceTransformer(str(bert_directory), device="cpu")
    assert_close(MultiViewEncoder({"view": model}).transform(TEXTS)["view"], model.encode(TEXTS))


FORK_SCRIPT = """
import os, signal, sys, threading
import numpy as np, torch
from torch import nn
from rashomon_rep.encoders import TorchEncoder, preprocessing, pretrained, workers
from rashomon_rep.encoders.providers import user_model

def to_pixels(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255

torch.set_num_threads(2)
layers = nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
encoder = TorchEncoder(nn.Sequential(*layers), to_pixels, device="cpu")
images = [np.full((128, 128, 3), 99, np.uint8)]
expected = encoder.transform(images)["logits"]
held = threading.Event()

def hold_locks():
    with (
        workers._thread_count_lock,
        pretrained._load_lock,
        preprocessing.tokenizer_lock,
        user_model._user_model_lock,
    ):
        held.set()
        threading.Event().wait()

threading.Thread(target=hold_locks, daemon=True).start()
held.wait()
if not os.fork():
    signal.alarm(60)
    with pretrained._load_lock, preprocessing.tokenizer_lock:
        os._exit(int(not np.allclose(encoder.transform(images)["logits"], expected)))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_child_forked_while_locks_are_held_returns_the_same_logits():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORK_SCRIPT], check=True)


def test_pandas_output_has_feature_names_and_input_index(members, paths):
    series = pd.Series(paths, index=range(100, 111))
    table = clone(members["vit"]).set_output(transform="pandas").fit_transform(series)
    assert list(table.columns) == [f"embedding{index}" for index in range(16)]
    assert list(table.index) == list(series.index)
    pipeline = make_pipeline(MultiViewEncoder(members), NeighborhoodAgreement(3))
    table = pipeline.set_output(transform="pandas").fit_transform(paths)
    assert list(table.columns) == ["own_vs_resnet", "own_vs_vit"]


def test_pipeline_predicts_disagreement_from_raw_images(members):
    images = make_photos(60)
    pool = MultiViewEncoder(members).transform(images)
    regressor = DisagreementRegressor(NeighborhoodAgreement(5, anchor="vit")).fit(pool)
    pipeline = make_pipeline(members["vit"], FrozenEstimator(regressor))
    np.testing.assert_allclose(pipeline.predict(images), regressor.predict(pool), atol=1e-4)


def test_pipeline_calibrates_a_classifier_from_directories(members, tmp_path):
    class_names = ["2", "10", "cat"]
    images = make_photos(100)
    predicted = members["own"].transform(images)["logits"].argmax(axis=1)
    for row, image in enumerate(images):
        split = "train" if row < 50 else "val" if row < 90 else "new"
        directory = tmp_path / split / class_names[(predicted[row] + (row % 5 < 3)) % 3]
        directory.mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{row}.png")

    encoder = MultiViewEncoder({"vit": members["vit"], "own": members["own"]})
    splits = [tmp_path / name for name in ("train", "val", "new")]
    (train, _), (val, y_val), (new, _) = map(list_images, splits)
    scaler = AgreementTemperatureScaler(reference=encoder.transform(train), classes=class_names)
    probabilities = make_pipeline(encoder, scaler).fit(val, y_val).predict_proba(new)

    predicted_labels = np.take(class_names, encoder.transform(new)["logits"].argmax(axis=1))
    np.testing.assert_array_equal(scaler.classes_[probabilities.argmax(axis=1)], predicted_labels)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert scaler.agreement_.anchor_ == "own"


@pytest.mark.parametrize(
    ("encoders", "options", "message"),
    [
        ("resnet18", {}, "must be a dict"),
        ({}, {}, "not empty"),
        (["resnet18", "resnet18"], {}, "twice"),
        ({"logits": "resnet18"}, {}, "other than 'logits'"),
        ({"own": Net()}, {}, "TorchEncoder"),
        (dict.fromkeys("ab", TorchEncoder(Net(), to_tensor)), {}, "output='features'"),
        ({"a": get_encoder("minilm", column="title")}, {}, "column to MultiViewEncoder"),
        (["resnet18"], {"batch_size": 0}, "batch_size"),
        (["resnet18"], {"precision": "half"}, "'float16'"),
        (["resnet18"], {"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_invalid_parameters_raise(encoders, options, message, images):
    with pytest.raises((TypeError, ValueError), match=message):
        MultiViewEncoder(encoders, **options).transform(images)


def test_mixed_modalities_raise(members, bert_directory):
    with pytest.raises(ValueError, match="'vit': 'image', 'bert': 'text'"):
        MultiViewEncoder({"vit": members["vit"], "bert": f"hf:{bert_directory}"}).transform(TEXTS)


def test_result_larger_than_memory_raises_after_the_first_batch(images):
    wide_encoder = TorchEncoder(
        torch.nn.Flatten(), lambda image: torch.ones(2**22), output="embedding"
    )
    with pytest.raises(MemoryError, match=r"343\.8 GiB.*cache_dir"):
        wide_encoder.set_params(batch_size=1).transform(images * 2000)
