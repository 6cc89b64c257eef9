"""A function as the estimator: its kinds of output, its failures, and the work that is kept."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.base import clone

from rashomon_rep import EstimatorCallError
from tests.selective.tables import assert_same_table
from tests.selective.tasks import (
    CLASSES,
    TEXT_TASK,
    fit_text_pipeline,
    make_table_task,
    make_text_model,
    predict_labels,
)

POOL, CALIBRATION, NEW = TEXT_TASK


def predict_proba(texts):
    return fit_text_pipeline().predict_proba(texts)


class HostedModel:
    """Records its inputs. ``corrupt`` replaces the result of a batch with ``bad_text``."""

    def __init__(self, function=predict_proba):
        self.function = function
        self.inputs = []
        self.bad_text = None
        self.corrupt = None

    def __call__(self, texts):
        assert type(texts) is list
        self.inputs += texts
        result = list(self.function(texts))
        return (
            self.corrupt(result, texts.index(self.bad_text)) if self.bad_text in texts else result
        )


def raise_timeout(result, index):
    raise TimeoutError("no response")


def replace_output(value):
    return lambda result, index: [*result[:index], value, *result[index + 1 :]]


@pytest.fixture(scope="module")
def expected_table():
    model = make_text_model(predict_proba, classes=CLASSES).fit(*CALIBRATION)
    return model.diagnose_predictions(NEW.X)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda proba: (row for row in proba),
        lambda proba: torch.tensor(proba, requires_grad=True),
        lambda proba: np.log(proba) + 1000,
        lambda proba: pd.DataFrame(proba, columns=CLASSES)[CLASSES[::-1]],
    ],
    ids=["lists", "generator", "tensor", "logits", "reordered columns"],
)
def test_equivalent_outputs_give_the_same_table(convert, expected_table):
    model = make_text_model(lambda texts: convert(predict_proba(texts)), classes=CLASSES)
    assert_same_table(model.fit(*CALIBRATION).diagnose_predictions(NEW.X), expected_table)


def test_binary_margins_and_probabilities_give_the_same_probabilities():
    def compute_margins(texts):
        return fit_text_pipeline().decision_function(texts) @ [0.5, 0.5, -0.5, -0.5]

    def compute_two_columns(texts):
        return expit(np.outer(compute_margins(texts), [-1, 1]))

    functions = [compute_two_columns, compute_margins, lambda t: compute_two_columns(t)[:, 1:]]
    y = np.isin(CALIBRATION.y, CLASSES[:2]).astype(int)
    results = [make_text_model(f).fit(CALIBRATION.X, y).predict_proba(NEW.X) for f in functions]
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-4)


@pytest.mark.parametrize("classes", [np.array([7, 3, 12, 5]), np.array([1.0, 2.0, 3.0, 4.0])])
def test_numeric_labels_are_not_read_as_scores(classes):
    def predict_numbers(texts):
        return classes[np.searchsorted(CLASSES, predict_labels(texts))]

    model = make_text_model(predict_numbers, refine_predictions=False)
    model.fit(CALIBRATION.X, classes[np.searchsorted(CLASSES, CALIBRATION.y)])
    assert model.classes_.tolist() == sorted(classes)
    assert model.predict(NEW.X).tolist() == predict_numbers(NEW.X).tolist()


@pytest.mark.parametrize("refine_predictions", [True, False])
def test_label_outside_the_classes_flags_its_row(refine_predictions):
    refusals = {POOL.X[0]: "?", CALIBRATION.X[0]: "?", NEW.X[1]: "I cannot help", NEW.X[2]: None}

    def predict_or_refuse(texts):
        return list(map(refusals.get, texts, predict_labels(texts)))

    model = make_text_model(predict_or_refuse, refine_predictions=refine_predictions)
    table = model.fit(*CALIBRATION).diagnose_predictions(NEW.X)
    assert model.classes_.tolist() == CLASSES.tolist()
    assert table["estimator_label"].tolist() == predict_or_refuse(NEW.X)
    assert table["is_flagged"][1:3].all()
    assert table["predicted_label"].tolist() == model.predict(NEW.X).tolist()
    assert (table["predicted_label"][1] in CLASSES) == refine_predictions


def test_labels_of_another_type_raise():
    model = make_text_model(lambda texts: predict_proba(texts).argmax(axis=1))
    with pytest.raises(ValueError, match=r"among the classes \['billing'.*240 of 240.*row 0"):
        model.fit(*CALIBRATION)


def test_labeled_pool_rows_are_never_classified():
    hosted = HostedModel()
    model = make_text_model(hosted, classes=CLASSES, reference_labels=POOL.y).fit(*CALIBRATION)
    model.add_reference(NEW.X[:5], NEW.y[:5])
    assert hosted.inputs == CALIBRATION.X
    model.add_reference(NEW.X[5:8])
    assert hosted.inputs == CALIBRATION.X + NEW.X[5:8]


def test_table_rows_arrive_as_dicts_in_batches():
    task = make_table_task()
    batches = []

    def predict_rows(rows):
        batches.append(rows)
        return predict_labels([row["text"] for row in rows])

    model = make_text_model(predict_rows, reference=task.pool.X, batch_size=100)
    model.fit(*task.calibration)
    assert list(map(len, batches)) == [100, 100, 40, 100, 100]
    assert batches[0][3] == task.calibration.X.iloc[3].to_dict()


BATCH = list(range(64, 96))
FAILURES = {
    "exception": (raise_timeout, BATCH, r"rows 64 to 95 of X.*TimeoutError\('no response'\)"),
    "count": (lambda result, _: result[1:], BATCH, "rows 64 to 95 of X.*32 outputs.*got 31"),
    "none": (lambda *_: None, BATCH, "rows 64 to 95 of X.*list or an array, got None"),
    "string": (lambda *_: "x" * 32, BATCH, "rows 64 to 95 of X.*list or an array"),
    "width": (replace_output([0.5, 0.5]), [70], r"row 70 of X.*4 numbers.*shape \(2,\)"),
    "matrix": (replace_output(np.eye(4)), [70], r"row 70 of X.*4 numbers.*shape \(4, 4\)"),
    "ragged": (replace_output([1, [0, 0]]), [70], "row 70 of X.*4 numbers"),
    "record": (replace_output({"label": "login"}), [70], "row 70 of X.*4 numbers.*'label'"),
    "missing": (replace_output(None), [70], "row 70 of X.*4 numbers.*None"),
    "nan": (replace_output([np.nan] * 4), [70], "row 70 of X.*probabilities.*nan"),
    "sum": (replace_output([0.9] * 4), [70], "row 70 of X.*sum to 1"),
}


@pytest.mark.parametrize(("corrupt", "rows", "message"), FAILURES.values(), ids=FAILURES)
def test_failure_names_the_rows_and_a_retry_repeats_only_those(
    corrupt, rows, message, expected_table
):
    hosted = HostedModel()
    hosted.bad_text = CALIBRATION.X[70]
    hosted.corrupt = corrupt
    model = make_text_model(hosted, classes=CLASSES)
    with pytest.raises(EstimatorCallError, match=message) as caught:
        model.fit(*CALIBRATION)
    assert caught.value.rows == rows
    assert list(caught.value.finished) == [r for r in range(len(hosted.inputs)) if r not in rows]
    np.testing.assert_allclose(caught.value.finished[5], predict_proba(CALIBRATION.X)[5])
    hosted.bad_text = None
    model.fit(*CALIBRATION)
    assert sorted(hosted.inputs) == sorted(
        CALIBRATION.X + POOL.X + [CALIBRATION.X[r] for r in rows]
    )
    assert_same_table(model.diagnose_predictions(NEW.X), expected_table)


def test_outputs_survive_an_interrupt_in_the_pool_and_a_later_error():
    def interrupt(*_):
        raise KeyboardInterrupt

    hosted = HostedModel()
    hosted.bad_text = POOL.X[-1]
    hosted.corrupt = interrupt
    model = make_text_model(hosted, classes=CLASSES)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*CALIBRATION)
    hosted.bad_text = None
    with pytest.raises(ValueError, match=r"(?s)not in the order.*outputs for 440 inputs"):
        model.set_params(classes=CLASSES[::-1]).fit(*CALIBRATION)
    model.set_params(classes=CLASSES).fit(*CALIBRATION)
    assert hosted.inputs == CALIBRATION.X + POOL.X + POOL.X[192:]


def test_retained_outputs_follow_their_inputs_and_are_used_once():
    hosted = HostedModel(predict_labels)
    model = make_text_model(hosted, batch_size=10, refine_predictions=False).fit(*CALIBRATION)
    hosted.bad_text = NEW.X[25]
    hosted.corrupt = raise_timeout
    with pytest.raises(EstimatorCallError) as caught:
        model.predict(NEW.X)
    assert isinstance(caught.value.__cause__, TimeoutError)
    remaining = [text for text in reversed(NEW.X) if text != hosted.bad_text]
    for expected_inputs in (remaining[:-20], remaining):
        hosted.inputs.clear()
        assert model.predict(remaining).tolist() == predict_labels(remaining)
        assert hosted.inputs == expected_inputs


def test_another_function_or_a_clone_uses_no_retained_output():
    hosted = HostedModel()
    model = make_text_model(hosted, classes=CLASSES[::-1])
    with pytest.raises(ValueError, match="not in the order"):
        model.fit(*CALIBRATION)
    hosted.inputs.clear()
    clone(model).set_params(classes=CLASSES).fit(*CALIBRATION)
    other = HostedModel()
    model.set_params(estimator=other, classes=CLASSES).fit(*CALIBRATION)
    assert hosted.inputs == other.inputs == CALIBRATION.X + POOL.X


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({}, CALIBRATION.y[1:], "y has 239 rows"),
        ({"reference_labels": POOL.y[1:]}, CALIBRATION.y, "reference_labels has 199 rows"),
        ({"batch_size": 0}, CALIBRATION.y, "batch_size must be"),
        ({"max_risk": 3}, CALIBRATION.y, "max_risk must be"),
    ],
)
def test_bad_arguments_raise_before_any_call(parameters, y, message):
    hosted = HostedModel()
    with pytest.raises(ValueError, match=message):
        make_text_model(hosted, classes=CLASSES, **parameters).fit(CALIBRATION.X, y)
    assert not hosted.inputs
