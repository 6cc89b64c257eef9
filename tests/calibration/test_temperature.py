"""The scaler on precomputed scores: the fit, and the input types of logits and labels."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss

from rashomon_rep import Views, config_context
from rashomon_rep.calibration import AgreementTemperatureScaler
from rashomon_rep.metrics import max_softmax

LINKS = ["inverse", "direct"]


def make_inputs(logits, score=None, name="logits"):
    score = np.full(len(logits), 0.5) if score is None else score
    return Views({name: logits, "score": score})


def fit_scaler(X, y, sample_weight=None, **options):
    return AgreementTemperatureScaler("score", **options).fit(X, y, sample_weight)


def fit_and_predict_proba(X, y, **options):
    return fit_scaler(X, y, **options).predict_proba(X)


def make_samples(seed=0, row_count=400, class_count=4):
    rng = np.random.default_rng(seed)
    logits, score = 3 * rng.normal(size=(row_count, class_count)), rng.random(row_count)
    y = (logits * (0.2 + score[:, None]) + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return logits, score, y


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("seed", range(5))
def test_fit_is_the_optimum_of_the_link(link, seed):
    logits, score, y = make_samples(seed, class_count=2 + 3 * seed)
    position = (score - score.min()) / np.ptp(score)

    def compute_loss(log_ends):
        power = -1 if link == "inverse" else 1
        temperature = np.interp(position, [0, 1], np.exp(log_ends) ** power) ** power
        return -log_softmax(logits / temperature[:, None], axis=1)[np.arange(len(y)), y].mean()

    best = minimize(compute_loss, [0, 0], method="Nelder-Mead", options={"xatol": 1e-7})
    X = make_inputs(logits, score)
    scaler = fit_scaler(X, y, link=link)
    np.testing.assert_allclose(scaler.temperatures_, np.exp(best.x), rtol=1e-4)
    assert scaler.score(X, y) == pytest.approx(-best.fun)


def test_prediction_methods_are_consistent(rng):
    logits, score, y = make_samples()
    X, weights = make_inputs(logits, score), rng.random(len(y))
    scaler = fit_scaler(X, y)
    proba = scaler.predict_proba(X)
    np.testing.assert_allclose(scaler.transform(X), logits / scaler.predict_temperature(X)[:, None])
    np.testing.assert_allclose(proba, softmax(scaler.transform(X), axis=1))
    np.testing.assert_allclose(np.exp(scaler.predict_log_proba(X)), proba)
    np.testing.assert_allclose(scaler.score_samples(X), proba.max(axis=1))
    np.testing.assert_array_equal(scaler.predict(X), logits.argmax(axis=1))
    np.testing.assert_array_equal(scaler.predict_proba(X[7:8]), proba[7:8])
    assert scaler.score(X, y, weights) == pytest.approx(-log_loss(y, proba, sample_weight=weights))
    assert scaler.predict_proba(X[:0]).shape == (0, 4)


@pytest.mark.parametrize("link", LINKS)
def test_integer_weights_equal_repeated_rows(link, rng):
    logits, score, y = make_samples()
    X, counts = make_inputs(logits, score), rng.integers(3, size=len(y))
    counts[score.argmax()] = 0
    rows = np.repeat(np.arange(len(y)), counts)
    weighted, repeated = (
        fit_scaler(X, y, counts, link=link),
        fit_scaler(X[rows], y[rows], link=link),
    )
    np.testing.assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X))


def test_new_scores_are_clipped_to_the_calibration_range():
    logits, score, y = make_samples()
    scaler = fit_scaler(make_inputs(logits, 0.4 + 0.1 * score), y)
    endpoints = scaler.predict_temperature(make_inputs(logits[:2], [0.0, 1.0]))
    np.testing.assert_allclose(endpoints, scaler.temperatures_)


@pytest.mark.filterwarnings("ignore:The calibration set has too few errors")
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("seed", range(30))
def test_small_degenerate_sets_give_finite_temperatures_and_keep_labels(link, seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(2, 12)
    logits = rng.normal(size=(row_count, 3)) * 10.0 ** rng.integers(-3, 4, size=(row_count, 1))
    y = logits.argmax(axis=1)
    y[: rng.integers(1, row_count + 1)] -= 1
    X = make_inputs(logits, rng.random(row_count).round(1))
    scaler = fit_scaler(X, y % 3, link=link)
    assert np.all((scaler.temperatures_ > 0) & np.isfinite(scaler.temperatures_))
    np.testing.assert_array_equal(scaler.predict_proba(X).argmax(axis=1), logits.argmax(axis=1))


def test_endpoint_temperature_has_a_lower_bound():
    X = make_inputs(np.tile([2.0, 0], (200, 1)), np.tile(np.linspace(0, 1, 20), 10))
    assert fit_scaler(X, ([1] + [0] * 19) * 10).temperatures_[1] == pytest.approx(
        0.1 * 2 / np.log(19)
    )


@pytest.mark.parametrize("link", LINKS)
def test_zero_accuracy_gives_finite_temperatures_and_keeps_labels(link):
    X = make_inputs([[2, 0], [0, 2]], [0.2, 0.8])
    scaler = fit_scaler(X, [1, 0], link=link)
    assert np.all((scaler.temperatures_ > 0) & np.isfinite(scaler.temperatures_))
    assert scaler.predict_proba(X).argmax(axis=1).tolist() == scaler.predict(X).tolist() == [0, 1]


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("scale", [1, 100, 1e-9])
def test_constant_scores_give_plain_temperature_scaling(link, scale):
    scaler = fit_scaler(make_inputs(np.tile([2 * scale, 0], (4, 1))), [0, 0, 0, 1], link=link)
    np.testing.assert_allclose(scaler.temperatures_, scale * 2 / np.log(3))


def test_no_errors_keeps_temperature_one_and_a_margin_is_zero_and_z():
    X = make_inputs([2.0, -1.0], [0.1, 0.9])
    with pytest.warns(UserWarning, match="no errors"):
        scaler = fit_scaler(X, [1, 0])
    np.testing.assert_array_equal(scaler.transform(X), [[0, 2], [0, -1]])
    assert scaler.predict_proba(X)[0, 1] == pytest.approx(0.881, abs=5e-4)


def test_top_probabilities_that_round_to_one_in_float32_are_ranked():
    X = make_inputs(np.float32([[20, 0], [25, 0]]))
    with pytest.warns(UserWarning, match="no errors"):
        assert np.diff(fit_scaler(X, [0, 0]).score_samples(X)) > 0


def test_shifted_logits_give_the_same_probabilities():
    logits, score, y = make_samples()
    expected = fit_and_predict_proba(make_inputs(logits, score), y)
    np.testing.assert_allclose(
        fit_and_predict_proba(make_inputs(logits + 1000, score), y), expected
    )


@pytest.mark.parametrize("mask", [-np.inf, -1e9, np.finfo(float).min])
def test_a_masked_class_is_kept_at_probability_zero(mask):
    logits, score, y = make_samples()
    proba = fit_and_predict_proba(
        make_inputs(np.column_stack([logits, np.full(len(y), mask)]), score), y
    )
    np.testing.assert_allclose(proba[:, :4], fit_and_predict_proba(make_inputs(logits, score), y))
    assert not proba[:, 4].any()


def test_a_masked_true_class_does_not_affect_the_temperature():
    logits, _, y = make_samples()
    logits[0, y[0]] = -np.inf
    expected = fit_scaler(make_inputs(logits[1:]), y[1:]).temperatures_
    np.testing.assert_allclose(fit_scaler(make_inputs(logits), y).temperatures_, expected)


def test_probabilities_are_passed_as_proba():
    logits, score, y = make_samples()
    proba = softmax(logits, axis=1)
    scaler = fit_scaler(make_inputs(logits, score), y)
    expected = scaler.predict_proba(make_inputs(logits, score))
    np.testing.assert_allclose(
        fit_and_predict_proba(make_inputs(proba, score, "proba"), y), expected
    )
    for invalid_logits in (proba, proba.astype(np.float16), proba[:, 0]):
        with pytest.raises(ValueError, match="proba="):
            fit_scaler(make_inputs(invalid_logits), y)
    with pytest.raises(ValueError, match="proba="):
        scaler.predict_proba(make_inputs(proba))
    with pytest.raises(ValueError, match="logits="):
        fit_scaler(make_inputs(logits, name="proba"), y)
    assert scaler.predict(make_inputs([[0.0, 1.0, 0.0, 0.0]])) == [1]


def test_binary_probabilities_with_exact_zeros_in_every_shape():
    logits, score, y = make_samples(class_count=2)
    p = expit(logits[:, 1] - logits[:, 0]).round(1)
    p[0] = 1 - y[0]
    first, *others = (
        fit_and_predict_proba(make_inputs(form, score, "proba"), y)
        for form in (p, p[:, None], np.column_stack([1 - p, p]))
    )
    assert first.shape == (len(y), 2)
    assert np.isfinite(np.log(first)).all()
    np.testing.assert_array_equal(others, [first, first])


@pytest.mark.parametrize("classes", [list("abcd"), list("dbac"), [3, 7, 11, 12], [7, 3, -1, 0]])
def test_named_classes_give_the_same_results_as_indices(classes):
    logits, score, y = make_samples()
    X, names = make_inputs(logits, score), np.array(classes)
    scaler = fit_scaler(X, pd.Series(names[y]), classes=classes)
    assert scaler.classes_.tolist() == sorted(classes)
    np.testing.assert_allclose(
        scaler.predict_proba(X), fit_and_predict_proba(X, y)[:, names.argsort()]
    )
    np.testing.assert_array_equal(scaler.predict(X), names[logits.argmax(axis=1)])
    assert scaler.score(X, names[y]) == pytest.approx(-log_loss(names[y], scaler.predict_proba(X)))
    tie = make_inputs(np.zeros((1, 4)))
    assert scaler.predict(tie) == [classes[0]]


def to_dataset_column(array, form=None):
    return datasets.Dataset.from_dict({"column": array.tolist()}).with_format(form)["column"]


@pytest.mark.parametrize(
    ("table", "column"),
    [
        (np.ndarray.tolist, np.ndarray.tolist),
        (pd.DataFrame, pd.Series),
        (lambda a: pd.DataFrame(a).convert_dtypes(), lambda a: pd.Series(a).convert_dtypes()),
        (lambda a: pd.Series(list(a)), lambda a: pd.Series(a, dtype="category")),
        (pl.DataFrame, pl.Series),
        (lambda a: pl.Series(a.tolist()), pl.DataFrame),
        (lambda a: torch.tensor(a, dtype=torch.bfloat16, requires_grad=True), torch.tensor),
        (lambda a: list(torch.tensor(a)), lambda a: list(torch.tensor(a))),
        (to_dataset_column, to_dataset_column),
        (lambda a: to_dataset_column(a, "torch"), lambda a: to_dataset_column(a, "polars")),
        (lambda a: pl.DataFrame({"logits": a.tolist()}), pd.Index),
        (lambda a: pd.DataFrame({"logits": a.tolist()}), lambda a: a.astype(object)),
        (lambda a: np.asfortranarray(a, ">f2"), lambda a: a.astype(float)[:, None]),
    ],
)
def test_input_types_of_logits_and_labels_give_equal_results(table, column):
    logits, score, y = make_samples()
    logits = (4 * logits).round() / 4  # exact in every float type
    expected = fit_and_predict_proba(make_inputs(logits, score), y)
    actual = fit_and_predict_proba(make_inputs(table(logits), column(score)), column(y))
    np.testing.assert_allclose(actual, expected)
    np.testing.assert_allclose(max_softmax(table(logits)), softmax(logits, axis=1).max(axis=1))
    proba = (64 * softmax(logits, axis=1)).round() / 64
    expected = fit_and_predict_proba(make_inputs(proba, score, "proba"), y)
    np.testing.assert_allclose(
        fit_and_predict_proba(make_inputs(table(proba), score, "proba"), y), expected
    )


@pytest.mark.parametrize(
    "column",
    [list, pd.Categorical, lambda a: pl.Series(a, dtype=pl.Categorical), to_dataset_column],
)
def test_input_types_of_text_labels_give_equal_results(column):
    logits, score, y = make_samples()
    X, names = make_inputs(logits, score), np.array(list("abcd"))
    actual = fit_and_predict_proba(X, column(names[y]), classes=column(names))
    np.testing.assert_array_equal(actual, fit_and_predict_proba(X, y))


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (datasets.Dataset.from_dict({"out": [[2, 0]]}), r"one column, as in dataset\['out'\]"),
        (list(torch.ones(5, 2).split(3)), "Concatenate a list of batches"),
        (list(torch.ones(6, 2).split(3)), "Concatenate a list of batches"),
        (pl.Series([None, [2, 0]]), "Row 0 of logits is missing"),
        (pl.Series([[2, 0], None]), "Row 1 of logits is missing"),
        (iter([[2, 0]]), "a list or a dense array"),
    ],
)
def test_invalid_logit_containers_raise(logits, message):
    with pytest.raises(ValueError, match=message):
        max_softmax(logits)


def test_blockwise_reading_keeps_results_and_row_indices_in_errors(tmp_path):
    logits, score, y = make_samples(row_count=1000, class_count=100)
    np.save(tmp_path / "logits.npy", logits.astype(np.float16))
    X = make_inputs(np.load(tmp_path / "logits.npy", mmap_mode="r"), score)
    scaler = fit_scaler(X, y)
    expected = scaler.predict_proba(X), scaler.predict(X), scaler.score(X, y)
    logits[700, 3] = np.nan
    with config_context(working_memory=1):
        np.testing.assert_equal(
            (scaler.predict_proba(X), scaler.predict(X), scaler.score(X, y)), expected
        )
        with pytest.raises(ValueError, match="Row 700 "):
            scaler.score_samples(make_inputs(logits, score))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, 7], {}, r"does not know: \[7\]"),
        (["cat", "dog", "cat"], {}, r"\['cat', 'dog'\].*classes="),
        ([0, 1, 0.5], {}, "continuous"),
        ([0, None, 1], {}, "Row 1 of y has no label"),
        (pd.Series(["a", "b", None], dtype="string"), {"classes": list("abc")}, "Row 2 of y"),
        (np.ones((3, 3)), {}, "Multilabel"),
        (np.eye(3), {"classes": list("cab")}, "one-hot with 3 columns"),
        ([0, 1], {}, "2 rows, but there are 3"),
        (None, {}, "requires y"),
        (datasets.Dataset.from_dict({"label": [0, 1, 1]}), {}, r"dataset\['label'\]"),
        (
            [0, 1, 1],
            {"classes": list("cab")},
            "column numbers, leave classes out.*cross_val_predict",
        ),
        ([0, 1, 1], {"classes": dict(enumerate("abc"))}, "a list or a dense array, in order"),
        ([0, 1, 1], {"classes": pd.Series([0, 1, "a"])}, "all text or all numbers"),
        ([0, 1, 1], {"classes": [0, 1]}, "2 classes, but .* 3 columns"),
        ([0, 1, 1], {"classes": [0, 1, 1]}, r"repeats \[1\]"),
        ([0, 1, 1], {"link": "log"}, "link must be one of"),
        ([0, 1, 1], {"sample_weight": [1, -1, 1]}, "not negative"),
    ],
)
def test_invalid_labels_and_options_raise(y, options, message):
    with pytest.raises(ValueError, match=message):
        fit_scaler(make_inputs(make_samples(row_count=3, class_count=3)[0]), y, **options)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"logits": [[2, 0], [np.nan, 0]]}, r"Row 1 of X\['logits'\]"),
        ({"logits": [[2, 0], [np.inf, 0]]}, r"Row 1 of X\['logits'\]"),
        ({"logits": np.ones((2, 3))}, "3 classes, but it had 2"),
        ({"proba": [0.2, 0.3]}, "Exactly one of"),
        ({"score": [0.2, 1.5]}, r"must lie in \[0, 1\]"),
        ({"score": [0.2, np.nan]}, r"Row 1 of X\['score'\]"),
    ],
)
def test_invalid_prediction_inputs_raise(entries, message):
    X = make_inputs([[2, 0], [3, 0]])
    with pytest.raises(ValueError, match=message):
        fit_scaler(X, [0, 1]).predict_proba(X.assign(**entries))


def test_tables_in_another_order_raise():
    logits, _, y = make_samples()
    table = pd.DataFrame(logits, columns=list("abcd"))
    with pytest.raises(ValueError, match="different orders"):
        fit_scaler(make_inputs(table), pd.Series(y)[::-1])
    with pytest.raises(ValueError, match="Put them in that order"):
        fit_scaler(make_inputs(table), table.columns[y], classes=list("dcba"))
    with pytest.raises(ValueError, match="Put them in that order"):
        fit_scaler(make_inputs(table), y).predict(make_inputs(table[list("dcba")]))


def test_labels_that_could_be_column_names_or_positions_need_classes():
    logits, _, y = make_samples()
    X, y = make_inputs(pd.DataFrame(logits, columns=[1, 2, 3, 4])), y.clip(max=2)
    with pytest.raises(ValueError, match="names or their positions"):
        fit_scaler(X, y + 1)
    np.testing.assert_array_equal(
        fit_and_predict_proba(X, y + 1, classes=range(1, 5)), fit_and_predict_proba(X, y)
    )


def test_a_failed_fit_leaves_the_scaler_unfitted():
    X = make_inputs([[2, 0], [3, 0]])
    scaler = fit_scaler(X, [0, 1])
    with pytest.raises(ValueError, match="does not know"):
        scaler.fit(X, [0, 2])
    with pytest.raises(NotFittedError):
        scaler.predict_proba(X)
