"""The documented program, scikit-learn's conventions, and feedback."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import transformers
from mapie.classification import SplitConformalClassifier
from scipy.special import softmax
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, cross_val_score
from sklearn.multiclass import OutputCodeClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import rashomon_rep as rr
from rashomon_rep.encoders import register_encoder, registry
from rashomon_rep.selective.estimators import to_torch_encoder
from tests.encoders.samples import make_photos
from tests.selective import tasks
from tests.selective.service import make_load_arguments
from tests.selective.tables import assert_same_table
from tests.selective.tasks import CLASSES, TEXT_TASK, fit_text_pipeline, make_text_model

POOL, CALIBRATION, NEW = TEXT_TASK


def make_text_pipeline(classifier):
    return make_pipeline(tasks.make_vectorizer(), classifier)


def test_program_with_a_named_encoder(bert_directory, path, monkeypatch):
    monkeypatch.setattr(registry, "_specs", dict(registry._specs))
    register_encoder("tiny", f"hf:{bert_directory / 'untrained'}", modality="text")
    estimator = FrozenEstimator(fit_text_pipeline())

    model = rr.SelectiveClassifier(estimator, ["tiny"], reference=POOL.X, max_risk=0.3)
    model.fit(*tasks.make_texts(600, seed=1))
    table = pd.DataFrame(model.diagnose_predictions(NEW.X))
    estimate = model.estimate_performance(NEW.X)
    rr.save(model.add_reference(NEW.X[:5], NEW.y[:5]), path)

    assert {"predicted_label", "correct_proba", "is_flagged", "reason"} < set(table)
    assert "neighbor_input" not in table
    assert estimate.rejection_rate == table["is_flagged"].mean() < 1
    del registry._specs["tiny"]
    loaded = rr.load(path)
    assert (loaded.reference, loaded.max_risk) == (None, 0.3)
    assert_same_table(loaded.diagnose_predictions(NEW.X), model.diagnose_predictions(NEW.X))
    with pytest.raises(ValueError, match=r"got None.*set_params\(reference="):
        loaded.fit(*CALIBRATION)
    assert (
        clone(loaded).set_params(reference=POOL.X, max_risk=None).fit(*CALIBRATION).score(*NEW)
        > 0.5
    )


@pytest.mark.parametrize(
    "estimator",
    [
        make_text_pipeline(MultinomialNB()),
        make_text_pipeline(OutputCodeClassifier(LogisticRegression(), code_size=3, random_state=0)),
        GridSearchCV(make_text_pipeline(SVC()), {"svc__C": [1]}, cv=2),
        CalibratedClassifierCV(make_text_pipeline(LogisticRegression()), cv=2),
    ],
    ids=["probabilities", "labels", "search", "meta-estimator"],
)
def test_unrefined_labels_are_the_estimators(estimator):
    model = make_text_model(estimator.fit(*POOL), refine_predictions=False).fit(*CALIBRATION)
    table = model.diagnose_predictions(pd.DataFrame({"text": NEW.X}))
    is_correct = table["predicted_label"] == NEW.y
    assert model.predict(NEW.X).tolist() == estimator.predict(NEW.X).tolist()
    assert table["predicted_label"].tolist() == table["estimator_label"].tolist()
    assert (
        table["correct_proba"][is_correct].mean() > table["correct_proba"][~is_correct].mean() + 0.2
    )


def test_unrefined_labels_follow_a_decision_threshold():
    pipeline = make_text_pipeline(FixedThresholdClassifier(LogisticRegression(), threshold=0.3))
    pipeline.fit(POOL.X, POOL.y == "login")
    model = make_text_model(pipeline, refine_predictions=False)
    predicted = model.fit(CALIBRATION.X, CALIBRATION.y == "login").predict(NEW.X)
    assert predicted.tolist() == pipeline.predict(NEW.X).tolist()
    assert predicted.tolist() != (pipeline.predict_proba(NEW.X)[:, 1] > 0.5).tolist()


def test_classes_rename_the_columns_and_their_order_is_irrelevant(text_model):
    expected = text_model.predict(NEW.X)
    reordered = make_text_model(classes=CLASSES[::-1]).fit(*CALIBRATION)
    assert reordered.predict(NEW.X).tolist() == expected.tolist()
    numbers = np.array([9, 2, 7, 4])
    renamed = make_text_model(classes=numbers)
    renamed.fit(CALIBRATION.X, numbers[np.searchsorted(CLASSES, CALIBRATION.y)])
    assert renamed.predict(NEW.X).tolist() == numbers[np.searchsorted(CLASSES, expected)].tolist()


def test_transformers_pipeline_takes_class_ids_and_keeps_its_max_length(bert_directory):
    pipeline = tasks.load_bert_pipeline(bert_directory, truncation=True, max_length=8)
    ids = {name: index for index, name in pipeline.model.config.id2label.items()}
    model = make_text_model(pipeline, refine_predictions=False)
    model.fit(CALIBRATION.X, list(map(ids.get, CALIBRATION.y)))
    assert model.predict(NEW.X).tolist() == [ids[record["label"]] for record in pipeline(NEW.X)]
    assert pipeline.tokenizer.model_max_length > 8
    pipeline.model.config.problem_type = "multi_label_classification"
    with pytest.raises(ValueError, match=r"single-label.*multi_label_classification"):
        model.fit(*CALIBRATION)


def test_transformers_pipeline_with_other_tokenizer_options_raises(bert_directory):
    pipeline = tasks.load_bert_pipeline(bert_directory, add_special_tokens=False)
    with pytest.raises(ValueError, match=r"got \['add_special_tokens'\]. Wrap it in a function"):
        make_text_model(pipeline).fit(*CALIBRATION)


def test_mapie_takes_an_array_of_texts(text_model):
    X, y = tasks.make_texts(600, seed=7)
    X = np.array(X, object)
    conformal = SplitConformalClassifier(text_model, confidence_level=0.9)
    _, sets = conformal.conformalize(X[:300], y[:300]).predict_set(X[300:])
    assert sets[np.arange(300), np.searchsorted(CLASSES, y[300:])].mean() == pytest.approx(
        0.9, abs=0.06
    )


def test_image_pipeline_runs_with_its_own_preprocessing():
    config = transformers.ViTConfig(
        image_size=16, patch_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    pipeline = transformers.pipeline(
        "image-classification",
        transformers.ViTForImageClassification(config).eval(),
        image_processor=transformers.ViTImageProcessor(size={"height": 16, "width": 16}),
        device="cpu",
    )
    images = make_photos(3)
    proba = softmax(to_torch_encoder(pipeline).transform(images)["logits"], axis=1)
    expected = [records[0]["score"] for records in pipeline(images)]
    np.testing.assert_allclose(proba.max(axis=1), expected, atol=1e-6)


def test_torch_estimator_never_runs_on_a_labeled_pool(tmp_path):
    pool, calibration, new = tasks.make_image_task(tmp_path)
    estimator = tasks.make_image_classifier()
    row_counts = []
    estimator.model.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    encoders = {"pixels": tasks.make_pixel_encoder()}
    model = rr.SelectiveClassifier(estimator, encoders, reference=pool.X, reference_labels=pool.y)
    model.fit(*calibration).add_reference(*new)
    # The determinism check runs one row twice.
    assert sum(row_counts) == len(calibration.y) + 2


@pytest.mark.parametrize(
    ("estimator", "error", "message"),
    [
        (make_text_pipeline(LogisticRegression()), NotFittedError, "Pipeline with no classes_"),
        ("model.joblib", TypeError, "estimator must be.*got str"),
        (tasks.make_image_classifier().model, TypeError, r"TorchEncoder\(model, preprocess\)"),
        (tasks.make_word_encoder(), ValueError, "must return logits"),
        (make_text_pipeline(SVC(decision_function_shape="ovo")).fit(*POOL), ValueError, "one-vs"),
    ],
    ids=["unfitted", "path", "module", "embedding", "one-vs-one"],
)
def test_invalid_estimator_raises(estimator, error, message):
    with pytest.raises(error, match=message):
        make_text_model(estimator).fit(*CALIBRATION)


def test_clone_is_unfitted_and_shares_an_uncopyable_estimator():
    class Client:
        lock = None

        def __call__(self, texts):
            return tasks.predict_labels(texts)

    client = Client()
    client.lock = threading.Lock()
    model = make_text_model(client, rejection_rate=0.2).fit(*CALIBRATION)
    cloned = clone(model)
    parameters = model.get_params(deep=False)
    assert all(value is parameters[name] for name, value in cloned.get_params(deep=False).items())
    assert not hasattr(cloned, "classes_")
    assert_same_table(
        cloned.fit(*CALIBRATION).diagnose_predictions(NEW.X), model.diagnose_predictions(NEW.X)
    )


def test_nested_parameters_do_not_modify_the_users_estimator():
    pipeline, encoder = fit_text_pipeline(), tasks.make_image_classifier()
    model = clone(make_text_model(pipeline)).set_params(estimator__logisticregression__max_iter=7)
    assert (model.estimator[-1].max_iter, pipeline[-1].max_iter == 7) == (7, False)
    assert model.estimator.predict(NEW.X).tolist() == pipeline.predict(NEW.X).tolist()
    model = clone(make_text_model(encoder)).set_params(estimator__head="1")
    assert (model.estimator.head, encoder.head) == ("1", None)


def test_score_counts_rows_without_a_class_as_errors(text_model):
    def predict_or_refuse(texts):
        return [None if text == NEW.X[0] else tasks.predict_labels([text])[0] for text in texts]

    model = make_text_model(predict_or_refuse, refine_predictions=False, ood_label=-1)
    y = [-1, -1, *tasks.predict_labels(NEW.X[2:4])]
    assert model.fit(*CALIBRATION).score(NEW.X[:4], y, sample_weight=[1, 1, 1, 5]) == 0.75
    with pytest.raises(ValueError, match="'X' and 'y' are in different orders"):
        text_model.score(pd.Series(NEW.X), pd.Series(NEW.y)[::-1])


def test_loaded_model_keeps_reference_labels_for_a_refit(path):
    rr.save(make_text_model(reference_labels=POOL.y).fit(*CALIBRATION), path)
    loaded = rr.load(path, **make_load_arguments("text", None))
    assert loaded.reference_labels.tolist() == POOL.y.tolist()


def test_cross_validation_scores_the_probabilities():
    model = make_text_model(fit_text_pipeline())
    log_losses = -cross_val_score(model, *CALIBRATION, cv=2, scoring="neg_log_loss")
    assert is_classifier(model)
    assert log_losses.max() < np.log(len(CLASSES)) / 1.5


def test_ood_rows_are_flagged_and_counted():
    ood_texts = tasks.make_ood_texts(60)
    model = make_text_model(tasks.predict_labels, ood_label="other")
    model.fit(CALIBRATION.X + ood_texts[:20], [*CALIBRATION.y, *["other"] * 20])
    assert model.classes_.tolist() == CLASSES.tolist()
    assert set(model.diagnose_predictions(ood_texts[20:])["reason"]) == {"ood"}
    estimate = model.estimate_performance(NEW.X + ood_texts[20:])
    assert estimate.ood_fraction == pytest.approx(0.4, abs=0.05)
    assert estimate.drift_p_value < 0.01


def test_estimate_describes_the_labels_of_predict(text_model):
    X, y = tasks.make_texts(1000, seed=5)
    accuracy = text_model.score(X, y)
    assert accuracy > fit_text_pipeline().score(X, y) + 0.1
    assert text_model.estimate_performance(X).accuracy == pytest.approx(accuracy, abs=0.05)
    estimate = text_model.estimate_performance(X, labeled_indices=range(200), labels=y[:200])
    assert estimate.accuracy_low < accuracy < estimate.accuracy_high


def test_failed_calls_leave_the_model_unchanged():
    model = make_text_model(store_inputs=True).fit(*CALIBRATION)
    state = dict(vars(model))
    expected = model.diagnose_predictions(NEW.X)
    for X, labels in [(NEW.X, NEW.y[1:]), ([*NEW.X[1:], None], NEW.y), (NEW.X[:1], [None])]:
        with pytest.raises(ValueError, match=r"(?i)row"):
            model.add_reference(X, labels)
    with pytest.raises(ValueError, match="does not know"):
        model.fit(NEW.X, ["unknown", *NEW.y[1:]])
    assert vars(model) == state
    assert_same_table(model.diagnose_predictions(NEW.X), expected)


def test_concurrent_feedback_loses_no_row_and_readers_see_one_pool():
    model = make_text_model(store_inputs=True).fit(*CALIBRATION)

    def add_and_diagnose(row):
        model.add_reference([NEW.X[row]], [NEW.y[row]])
        return model.diagnose_predictions(NEW.X[:12])

    with ThreadPoolExecutor(4) as executor:
        tables = list(executor.map(add_and_diagnose, range(12)))
    final = pickle.loads(pickle.dumps(model)).diagnose_predictions(NEW.X[:12])
    assert final["neighbor_input"].tolist() == NEW.X[:12]
    assert sorted(final["neighbor_id"]) == list(range(200, 212))
    texts = dict(enumerate(POOL.X)) | dict(zip(final["neighbor_id"], NEW.X, strict=False))
    for table in tables:
        assert table["neighbor_input"].tolist() == list(map(texts.get, table["neighbor_id"]))


def test_cache_dir_is_used_and_needs_trust_after_load(tmp_path, path, text_model):
    model = make_text_model(cache_dir=tmp_path / "cache").fit(*CALIBRATION)
    assert list((tmp_path / "cache").rglob("rows.sqlite"))
    assert_same_table(model.diagnose_predictions(NEW.X), text_model.diagnose_predictions(NEW.X))
    rr.save(model, path)
    assert rr.load(path, **make_load_arguments("text", None)).cache_dir is None
