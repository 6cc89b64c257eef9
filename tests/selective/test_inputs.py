"""Raw inputs in the containers that users have, and the view of a table's features."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image
from scipy.sparse import csr_matrix
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import NotFittedError

from rashomon_rep import SelectiveClassifier
from rashomon_rep.encoders import UnreadableInputError
from rashomon_rep.selective.features import FeatureProjection
from rashomon_rep.selective.inputs import StoredInputs
from tests.selective import tasks
from tests.selective.tables import assert_same_table
from tests.selective.tasks import TEXT_TASK, make_text_model, predict_labels

POOL, CALIBRATION, NEW = TEXT_TASK
CONTAINERS = {
    "tuple": tuple,
    "generator": iter,
    "array": np.array,
    "object column": lambda texts: np.array(texts, object)[:, None],
    "pandas Series": pd.Series,
    "pandas column": lambda texts: pd.DataFrame({"body": texts}),
    "polars Series": pl.Series,
    "polars column": lambda texts: pl.DataFrame({"body": texts}),
}
TABLES = {
    "pandas": lambda texts: pd.DataFrame({"text": texts, "other": 1}),
    "polars": lambda texts: pl.DataFrame({"other": range(len(texts)), "text": texts}),
    "dataset": lambda texts: datasets.Dataset.from_dict({"text": texts, "other": texts[::-1]}),
}


def diagnose_in_container(convert, estimator=None):
    model = make_text_model(estimator, reference=convert(POOL.X), store_inputs=True)
    table = model.fit(convert(CALIBRATION.X), CALIBRATION.y).diagnose_predictions(convert(NEW.X))
    table.pop("id", None)
    return table


@pytest.fixture(scope="module")
def expected_tables():
    return {kind: diagnose_in_container(list, kind) for kind in (None, predict_labels)}


@pytest.mark.parametrize("convert", (CONTAINERS | TABLES).values(), ids=CONTAINERS | TABLES)
def test_text_pipeline_reads_every_container(convert, expected_tables):
    assert_same_table(diagnose_in_container(convert), expected_tables[None])


@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_function_receives_a_list_from_every_container(convert, expected_tables):
    assert_same_table(
        diagnose_in_container(convert, predict_labels), expected_tables[predict_labels]
    )


def test_pandas_indexes_identify_rows_and_neighbors(text_model):
    pool = pd.Series(POOL.X, index=np.arange(len(POOL.X))[::-1] + 1000)
    new = pd.Series(NEW.X, index=np.arange(len(NEW.X)) + 5000)
    model = make_text_model(reference=pool, store_inputs=True).fit(*CALIBRATION)
    table = model.diagnose_predictions(new)
    positions = text_model.diagnose_predictions(NEW.X)["neighbor_id"]
    assert next(iter(table)) == "id"
    assert table["id"].tolist() == new.index.tolist()
    assert table["neighbor_id"].tolist() == pool.index[positions].tolist()
    assert table["neighbor_input"].tolist() == pool[table["neighbor_id"]].tolist()
    assert pd.DataFrame(table).shape == pl.DataFrame(table).shape == (len(new), len(table))

    table = model.add_reference(new[:5], NEW.y[:5]).diagnose_predictions(new)
    assert table["neighbor_id"][:5].tolist() == new.index[:5].tolist()
    assert table["neighbor_input"].tolist() == pd.concat([pool, new])[table["neighbor_id"]].tolist()
    table = model.add_reference(NEW.X[5:6], NEW.y[5:6]).diagnose_predictions(NEW.X[5:6])
    assert (table["neighbor_id"][0], table["neighbor_input"][0]) == (5005, NEW.X[5])


def test_labels_in_another_index_order_raise(text_model):
    X = pd.Series(CALIBRATION.X)
    shuffled = pd.Series(CALIBRATION.y)[::-1]
    with pytest.raises(ValueError, match="'X' and 'y' are in different orders"):
        make_text_model().fit(X, shuffled)
    with pytest.raises(ValueError, match="'reference' and 'reference_labels' are in different"):
        make_text_model(reference=X, reference_labels=shuffled).fit(*NEW)
    with pytest.raises(ValueError, match="'X' and 'labels' are in different orders"):
        text_model.add_reference(X, shuffled)


METHODS = ["predict", "diagnose_predictions", "estimate_performance", "add_reference"]


@pytest.mark.parametrize("method", METHODS)
def test_bare_string_and_unfitted_model_raise(method, text_model):
    with pytest.raises(TypeError, match=r"X must be a sequence.*got str. Put one sample in a list"):
        getattr(text_model, method)("my card is lost")
    with pytest.raises(NotFittedError):
        getattr(make_text_model(), method)(NEW.X)


def test_empty_batch_raises_and_empty_feedback_changes_nothing(text_model):
    for method in METHODS[:-1]:
        with pytest.raises(ValueError, match="X must contain at least one input"):
            getattr(text_model, method)([])
    state = dict(vars(text_model))
    assert text_model.add_reference([], []) is text_model
    assert vars(text_model) == state
    with pytest.raises(ValueError, match="labels has 1 rows"):
        text_model.add_reference([], ["login"])


def test_errors_name_the_reference():
    with pytest.raises(TypeError, match=r"reference must be a sequence.*got str"):
        make_text_model(reference="train.csv").fit(*CALIBRATION)
    with pytest.raises(UnreadableInputError, match=r"(?s)row 200.*got nan.*in reference"):
        make_text_model(reference=pd.Series([*POOL.X, None])).fit(*CALIBRATION)


def test_row_result_does_not_depend_on_its_batch(text_model):
    texts = [*NEW.X[:3], "", "unseen words only"]
    rows = [text_model.diagnose_predictions([text]) for text in texts]
    expected = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    assert_same_table(text_model.diagnose_predictions(texts), expected)
    assert expected["is_flagged"][3:].all()


def test_images_as_paths_arrays_and_objects(tmp_path):
    pool, calibration, (paths, _) = tasks.make_image_task(tmp_path)
    encoders = {"pixels": tasks.make_pixel_encoder()}
    model = SelectiveClassifier(
        tasks.make_image_classifier(), encoders, reference=pool.X, store_inputs=True
    )
    expected = model.fit(*calibration).diagnose_predictions(paths)
    assert expected["neighbor_input"].tolist() == [str(pool.X[i]) for i in expected["neighbor_id"]]
    pixels = np.stack([np.array(Image.open(path)) for path in paths])
    images = list(map(Image.fromarray, pixels))
    for X in (
        list(map(str, paths)),
        pixels,
        images,
        pl.DataFrame({"image": map(str, paths), "n": 1}),
    ):
        assert_same_table(model.diagnose_predictions(X), expected)
    with pytest.raises(ValueError, match=r"store_inputs=True needs.*got Image in row 0"):
        model.add_reference(images)


def test_table_rows_with_one_text_are_distinct_and_columns_match_by_name():
    task = tasks.make_table_task()
    names = {"text": "body"}
    pool, calibration, new = (tasks.Split(X.rename(columns=names), y) for X, y in task)
    pipeline = tasks.fit_table_pipeline(pool, "body")
    model = make_text_model(pipeline, reference=pool.X, reference_labels=pool.y)
    with pytest.raises(ValueError, match="column must name which"):
        model.fit(*calibration)
    # These rows have a pool row's text. They would be left out, with a warning, as pool rows.
    X = pd.concat([calibration.X, pool.X[:5].assign(amount=lambda rows: rows["amount"] + 900)])
    model.set_params(column="body").fit(X, [*calibration.y, *pool.y[:5]])
    reordered = pl.DataFrame(new.X.to_dict("list")).select("channel", "amount", "body")
    np.testing.assert_allclose(model.predict_proba(reordered), model.predict_proba(new.X))


def test_numeric_table_with_missing_values_needs_no_encoder(rng):
    y = rng.integers(3, size=700)
    values = (np.eye(3)[y].repeat(2, axis=1) + rng.normal(size=(700, 6))) * 10.0 ** np.arange(6)
    values[rng.random(values.shape) < 0.05] = np.nan
    X = pd.DataFrame(values).astype("Float64")
    estimator = HistGradientBoostingClassifier(max_iter=5, max_depth=1).fit(X[:300], y[:300])
    model = SelectiveClassifier(estimator, [], reference=X[:300], reference_labels=y[:300])
    model.fit(X[300:500], y[300:500])
    assert model.score(X[500:], y[500:]) > estimator.score(X[500:], y[500:])


def test_function_of_texts_needs_an_encoder():
    with pytest.raises(ValueError, match="encoders must name at least one model"):
        SelectiveClassifier(predict_labels, [], reference=POOL.X).fit(*CALIBRATION)


def test_projection_ignores_units_and_sparsity(rng):
    features = np.hstack([rng.normal(size=(50, 3)), rng.random((50, 700)) < 0.1, np.ones((50, 1))])
    expected = FeatureProjection().fit(features).transform(features)
    assert expected.shape == (50, 513)
    features[:, :3] = features[:, :3] * [1e6, 1e-3, 1] + [0, 5, 1e4]
    original = features.copy()
    for matrix in (features, csr_matrix(features)):
        np.testing.assert_allclose(
            FeatureProjection().fit(matrix).transform(matrix), expected, atol=1e-4
        )
    np.testing.assert_array_equal(features, original)


def test_projection_matches_columns_by_name(rng):
    table = pd.DataFrame(rng.normal(size=(20, 3)), columns=["a", "b", "c"])
    projection = FeatureProjection().fit(table)
    reordered = pl.DataFrame(table[["c", "a", "b"]].to_dict("list"))
    np.testing.assert_array_equal(projection.transform(reordered), projection.transform(table))
    with pytest.raises(ValueError, match=r"lacks 1 of the columns.*'b'"):
        projection.transform(table.rename(columns={"b": "d"}))


def test_stored_inputs_keep_any_string():
    strings = ["", "naïve 日本語", "nul\0", "undecodable \udcff.png"]
    stored = StoredInputs().fit(strings[:2]).concatenate(strings[2:])
    assert stored.take(np.array([3, 2, 1, 0, -1])).tolist() == [*strings[::-1], None]
