"""Every kind of estimator, from raw input, through a new process, feedback and a second file."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.frozen import FrozenEstimator

import rashomon_rep as rr
from tests.persistence.files import list_pool_members
from tests.selective import tasks
from tests.selective.service import make_load_arguments
from tests.selective.tables import assert_same_table
from tests.selective.tasks import CLASSES, TEXT_TASK, make_text_model

KINDS = ["text", "table", "torch", "transformers", "decision_function", "predict_proba", "labels"]


class Case(NamedTuple):
    model: rr.SelectiveClassifier
    task: tasks.Task
    # The labels of the new rows, from the estimator alone.
    estimator_labels: list

    @property
    def feedback(self):
        """The first ten new rows, each with another label than the model predicts."""
        X = self.task.new.X[:10]
        classes = self.model.classes_
        return X, classes[np.searchsorted(classes, self.model.predict(X)) - 1]


def make_case(kind, directory, bert_directory):
    task = TEXT_TASK
    pipeline = tasks.fit_text_pipeline()
    labels = pipeline.predict(task.new.X)
    if kind == "text":
        model = make_text_model(store_inputs=True)
    elif kind == "table":
        task = tasks.make_table_task()
        pipeline = tasks.fit_table_pipeline(task.pool)
        model = make_text_model(FrozenEstimator(pipeline), reference=task.pool.X)
        labels = pipeline.predict(task.new.X)
    elif kind == "torch":
        task = tasks.make_image_task(directory)
        estimator = tasks.make_image_classifier()
        encoders = {"pixels": tasks.make_pixel_encoder()}
        model = rr.SelectiveClassifier(estimator, encoders, reference=task.pool.X)
        images = torch.stack([tasks.to_centered_pixels(Image.open(path)) for path in task.new.X])
        labels = estimator.model(images).argmax(dim=1)
    elif kind == "transformers":
        model = make_text_model(tasks.load_bert_pipeline(bert_directory))
        labels = np.array([record["label"] for record in model.estimator(task.new.X)])
    elif kind == "labels":
        model = make_text_model(tasks.predict_labels, reference_labels=task.pool.y)
    else:
        model = make_text_model(getattr(pipeline, kind), classes=CLASSES)
    return Case(model.fit(*task.calibration), task, labels.tolist())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="module")
def cases(directory, bert_directory):
    cases = {kind: make_case(kind, directory, bert_directory) for kind in KINDS}
    for kind, case in cases.items():
        rr.save(case.model, directory / f"{kind}.first")
    return cases


@pytest.fixture(scope="module")
def responses(cases, directory, bert_directory):
    requests = {kind: (case.task.new.X, case.feedback) for kind, case in cases.items()}
    (directory / "requests").write_bytes(pickle.dumps(requests))
    command = [sys.executable, "-m", "tests.selective.service", directory, bert_directory]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    return pickle.loads((directory / "responses").read_bytes())


@pytest.mark.parametrize("kind", KINDS)
def test_methods_agree_and_improve_on_the_estimator(kind, cases):
    model, (_, _, (X, y)), estimator_labels = cases[kind]
    table = model.diagnose_predictions(X)
    proba = model.predict_proba(X)
    assert table["estimator_label"].tolist() == estimator_labels
    assert model.predict(X).tolist() == table["predicted_label"].tolist()
    assert model.predict(X).tolist() == model.classes_[proba.argmax(axis=1)].tolist()
    np.testing.assert_allclose(proba.sum(axis=1), 1)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), proba)
    np.testing.assert_allclose(model.score_samples(X), table["correct_proba"])
    assert table["is_flagged"][table["correct_proba"] < model.threshold_].all()
    assert model.score(X, y) > np.mean(y == estimator_labels)


@pytest.mark.parametrize("kind", KINDS)
def test_new_process_reproduces_the_table(kind, cases, responses):
    model, task, _ = cases[kind]
    assert_same_table(responses[kind][0], model.diagnose_predictions(task.new.X))


@pytest.mark.parametrize("kind", KINDS)
def test_feedback_after_load_persists(kind, cases, responses, directory, bert_directory):
    case = cases[kind]
    table = responses[kind][1]
    is_corrected = table["predicted_label"][:10] == case.feedback[1]
    assert (is_corrected | table["is_flagged"][:10]).all()
    reloaded = rr.load(directory / f"{kind}.second", **make_load_arguments(kind, bert_directory))
    assert_same_table(reloaded.diagnose_predictions(case.task.new.X), table)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("responses")
def test_files_hold_the_pool_once_and_raw_inputs_only_on_request(kind, cases, directory):
    model, task, _ = cases[kind]
    inputs = [part.X["text"] if kind == "table" else part.X for part in task]
    pool, calibration, new = ([os.fsencode(item) for item in part] for part in inputs)
    for suffix, pool_inputs in [("first", pool), ("second", pool + new[:10])]:
        path = directory / f"{kind}.{suffix}"
        content = path.read_bytes()
        stored = [item for item in pool + calibration + new if item in content]
        assert stored == (pool_inputs if model.store_inputs else [])
        view_count = 2 if kind in ("table", "torch", "transformers") else 1
        assert len(list_pool_members(path)) == view_count


@pytest.mark.parametrize("kind", ["table", "torch", "transformers", "labels"])
def test_pickle_reproduces_the_table(kind, cases):
    model, task, _ = cases[kind]
    restored = pickle.loads(pickle.dumps(model))
    X = task.new.X
    assert_same_table(restored.diagnose_predictions(X), model.diagnose_predictions(X))


@pytest.mark.usefixtures("cases")
@pytest.mark.parametrize(
    ("kind", "estimator", "message"),
    [
        ("labels", None, "is a function.*estimator=.*got NoneType"),
        ("transformers", len, "is a TextClassificationPipeline.*estimator="),
        ("text", len, "needs no estimator"),
    ],
)
def test_load_names_the_estimator_that_it_needs(kind, estimator, message, directory):
    arguments = make_load_arguments("text", None)
    with pytest.raises(rr.SavedFileError, match=message):
        rr.load(directory / f"{kind}.first", estimator=estimator, **arguments)


@pytest.mark.usefixtures("cases")
def test_loading_with_another_pipeline_raises_at_first_use(directory, bert_directory):
    arguments = make_load_arguments("transformers", bert_directory)
    arguments["estimator"].model.classifier.weight.data *= -1
    model = rr.load(directory / "transformers.first", **arguments)
    with pytest.raises(ValueError, match="other outputs than when it was saved"):
        model.predict(TEXT_TASK.new.X)
