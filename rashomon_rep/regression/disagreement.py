"""Paper 1's method: learn the measured disagreement from the anchor's embedding alone."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter, validate_data

from rashomon_rep._utils import (
    ArrayInput,
    Device,
    Float32Array,
    Float64Array,
    check_embedding_shape,
    find_zero_rows,
    is_dask,
    to_numpy,
    to_real_numbers,
)
from rashomon_rep.agreement import NeighborhoodAgreement
from rashomon_rep.agreement.base import BaseAgreement
from rashomon_rep.neighbors.view_checks import check_view_values
from rashomon_rep.regression.landmarks import LandmarkRegressor
from rashomon_rep.regression.streaming import (
    MAX_SPARSE_WIDTH,
    RowReader,
    Seed,
    StreamingRegressor,
    is_wide_and_sparse,
    make_generator,
)
from rashomon_rep.regression.targets import measure_disagreement, measure_with_mixup
from rashomon_rep.views import (
    Views,
    ViewsLike,
    align_columns,
    as_views,
    check_same_order,
    get_column_names,
    get_embedding_widths,
    get_source,
    has_views,
    resolve_anchor,
)

type AnchorInput = ViewsLike | ArrayInput

# Rounding may take 1 - agreement this far outside [0, 1].
_TARGET_TOLERANCE = 1e-6


@dataclass(eq=False, repr=False)
class DisagreementRegressor(RegressorMixin, TransformerMixin, BaseEstimator):
    """Predict how much several models disagree about a sample, from one model's embedding.

    ``fit`` measures the disagreement of every pool row, and learns it from the anchor view
    scaled to length 1. Prediction needs neither the pool nor the other models.

    Parameters
    ----------
    agreement : scorer, optional
        What to predict: by default ``NeighborhoodAgreement()`` around the anchor. A clone is
        fitted on the pool and then discarded. A frozen scorer measures the rows given to ``fit``
        against its own pool.
    regressor : scikit-learn regressor, optional
        By default a :class:`LandmarkRegressor`. The paper's is ``NeuralRegressor()``.
    anchor : str or int, optional
        The view to predict from, by name or position. By default the scorer's anchor.
    device : str, default="auto"
        Where to measure, and to train a :class:`NeuralRegressor`. It applies to nested estimators
        whose device is ``"auto"``.
    random_state : int, RandomState or Generator, optional
        Seeds the regressor, unless its own ``random_state`` is set.

    Attributes
    ----------
    anchor_ : str or None
        The anchor's name. None after fitting a single array that no parameter names.
    regressor_ : regressor
        Maps unit anchor rows to disagreement.
    n_features_in_ : int
        The anchor's width.
    anchor_columns_ : tuple of str or None
        The anchor's column names, if it was a DataFrame.
    folded_width_ : int or None
        For a sparse anchor of over 3,072 columns, the width that ``regressor_`` reads: column j is
        added to column ``j % folded_width_``.

    Examples
    --------
    >>> import numpy as np
    >>> from rashomon_rep import Views
    >>> clip = np.random.default_rng(0).normal(size=(300, 16))
    >>> model = DisagreementRegressor().fit(Views(clip=clip, dino=clip[:, :8]))
    >>> model.predict(clip[:5]).shape
    (5,)
    """

    agreement: BaseEstimator | None = None
    _: KW_ONLY
    regressor: BaseEstimator | None = None
    anchor: str | int | None = None
    device: Device = "auto"
    random_state: Seed = None

    def fit(
        self,
        X: AnchorInput,
        y: ArrayInput | None = None,
        *,
        X_val: AnchorInput | None = None,
        y_val: ArrayInput | None = None,
    ) -> Self:
        """Measure disagreement, and learn it.

        Parameters
        ----------
        X : Views, or array-like of shape (n_samples, width)
            The pool, or a single anchor array whose disagreement is already known.
        y : array-like of shape (n_samples,), optional
            The disagreement of a single array, in [0, 1]. Ignored with views, because a Pipeline
            passes class labels to every step.
        X_val : Views, or array-like of shape (n_validation, width), optional
            Validation rows for the regressor. If they and X hold the compared views, they are
            measured against the pool.
        y_val : array-like of shape (n_validation,), optional
            The disagreement of validation rows that cannot be measured. Otherwise ignored.
        """
        regressor = self._make_regressor()
        if X_val is None and y_val is not None:
            raise ValueError("y_val requires X_val, got X_val=None. Pass the validation rows too.")
        if X_val is not None and not has_fit_parameter(regressor, "X_val"):
            raise ValueError(
                f"{type(regressor).__name__}.fit takes no validation rows. Omit X_val, or "
                "use a regressor that takes them, such as NeuralRegressor."
            )
        for name in ("regressor_", "feature_names_in_"):
            self.__dict__.pop(name, None)

        scorer: Any = None
        if has_views(X):
            X = as_views(X)
            scorer = self._fit_scorer(X)
            if isinstance(getattr(scorer, "estimator", None), BaseAgreement):
                # Mixup samples have no column names, so X must have the frozen pool's order.
                X = scorer._pool.align_columns(X)
            views, name = X, self._resolve_anchor(X, scorer)
            self.anchor_: str | None = name
        else:
            self.anchor_ = self._get_anchor_parameter()
            views, name = _wrap_single_array(X), "X"
            validate_data(self, get_source(views, name)[0], y, skip_check_array=True)
        # A scorer has checked its own pool, and a sample would compute a Dask chunk twice.
        if scorer is None and not is_dask(get_source(views, name)[0]):
            check_view_values(views, name)
        self.n_features_in_ = views.shape_of(name)[1]
        self.anchor_columns_ = get_column_names(views, name)
        self.folded_width_ = MAX_SPARSE_WIDTH if is_wide_and_sparse(views, name) else None
        rows = RowReader.from_view(views, name, folded_width=self.folded_width_)

        # Third-party regressors need the whole matrix in memory.
        def as_input(reader: RowReader) -> RowReader | Float32Array:
            if not reader.shape[0]:
                raise ValueError("Found 0 sample(s) to fit on, while a minimum of 1 is required.")
            if isinstance(regressor, StreamingRegressor):
                return reader
            return reader.read(range(reader.shape[0]))

        options: dict[str, Any] = {}
        if X_val is not None:
            validation_rows = self._make_anchor_reader(X_val)
            if _can_measure(scorer, X_val):
                y_val = 1 - scorer.score_samples(X_val)
            else:
                y_val = _check_disagreement(y_val, "y_val", X_val, validation_rows.shape[0])
            options = {"X_val": as_input(validation_rows), "y_val": y_val}
        if scorer is None:
            y = _check_disagreement(y, "y", X, rows.shape[0])
        elif isinstance(regressor, LandmarkRegressor):
            rng = make_generator(regressor.random_state)
            y, options["blends"] = measure_with_mixup(scorer, views, name, rng)
        else:
            y = measure_disagreement(scorer, views)
        del scorer  # Frees the search index before training.
        self.regressor_ = regressor.fit(as_input(rows), y, **options)
        return self

    def predict(self, X: AnchorInput) -> Float64Array:
        """Predict disagreement: 1 - agreement.

        Parameters
        ----------
        X : array-like of shape (n_samples, width), or Views that hold the anchor

        Returns
        -------
        ndarray of shape (n_samples,)
            In [0, 1]. An all-zero row gets 1.
        """
        check_is_fitted(self, "regressor_")
        rows = self._make_anchor_reader(X)
        predicted = rows.map(self._predict_block, np.empty(rows.shape[0]))
        return predicted.clip(0, 1)

    def score_samples(self, X: AnchorInput) -> Float64Array:
        """Predict agreement, the paper's target: shape (n_samples,), higher is more trustworthy."""
        return 1 - self.predict(X)

    def transform(self, X: AnchorInput) -> Float64Array:
        """Return the predicted disagreement as one column, of shape (n_samples, 1)."""
        return self.predict(X)[:, None]

    def score(
        self, X: AnchorInput, y: ArrayInput | None = None, sample_weight: ArrayInput | None = None
    ) -> float:
        """Return the R² of the predicted disagreement.

        Parameters
        ----------
        X : array-like of shape (n_samples, width), or Views that hold the anchor
        y : array-like of shape (n_samples,), optional
            The measured disagreement. With a frozen ``agreement`` and all its views in X, it is
            measured here, and y is ignored as in ``fit``.
        sample_weight : array-like of shape (n_samples,), optional
        """
        predicted = self.predict(X)
        if isinstance(self.agreement, FrozenEstimator) and _can_measure(self.agreement, X):
            y = 1 - self.agreement.score_samples(X)
        # With views, an integer y holds the class labels that cross-validation also passes to fit.
        elif y is None or (has_views(X) and to_numpy(y).dtype.kind in "biu"):
            raise ValueError(
                "The regressor keeps no pool, so score cannot measure these rows. Pass their "
                "disagreement as y, 1 - scorer.score_samples(X), and not class labels. Or build "
                "the regressor with agreement=FrozenEstimator(scorer)."
            )
        measured = _check_disagreement(y, "y", X, len(predicted))
        return float(r2_score(measured, predicted, sample_weight=sample_weight))

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Return the name of the one output column, ``disagreement``."""
        check_is_fitted(self)
        return np.array(["disagreement"], dtype=object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "regressor_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _make_regressor(self) -> BaseEstimator:
        if self.regressor is not None and not hasattr(self.regressor, "predict"):
            raise ValueError(
                "regressor must be None or a scikit-learn regressor, such as NeuralRegressor(), "
                f"got {self.regressor!r}."
            )
        regressor = LandmarkRegressor() if self.regressor is None else clone(self.regressor)
        _replace_default(regressor, "device", "auto", lambda: self.device)
        if self.random_state is not None:
            rng = make_generator(self.random_state)
            _replace_default(regressor, "random_state", None, lambda: int(rng.integers(2**31)))
        return regressor

    def _fit_scorer(self, X: Views) -> BaseEstimator:
        if isinstance(self.agreement, FrozenEstimator):
            return self.agreement
        if self.agreement is None:
            scorer = NeighborhoodAgreement(anchor=0 if self.anchor is None else self.anchor)
        elif hasattr(self.agreement, "fit") and hasattr(self.agreement, "score_samples"):
            scorer = clone(self.agreement)
        else:
            raise ValueError(
                "agreement must be None or a scorer with fit and score_samples, such as "
                f"NeighborhoodAgreement(), got {self.agreement!r}."
            )
        _replace_default(scorer, "device", "auto", lambda: self.device)
        return scorer.fit(X)

    def _resolve_anchor(self, X: Views, scorer: BaseEstimator) -> str:
        anchor = getattr(scorer, "anchor_", None) if self.anchor is None else self.anchor
        if anchor is None:
            raise ValueError(
                "The scorer has no anchor and anchor=None. Set anchor to the view to predict from, "
                f"one of {list(X.embedding_names)}."
            )
        return resolve_anchor(anchor, X.embedding_names)

    def _get_anchor_parameter(self) -> str | None:
        anchor = self.anchor
        if anchor is None:
            anchor = getattr(self.agreement, "anchor_", getattr(self.agreement, "anchor", None))
        return anchor if isinstance(anchor, str) else None

    def _make_anchor_reader(self, X: AnchorInput) -> RowReader:
        views = as_views(X) if has_views(X) else _wrap_single_array(X)
        name = self._find_anchor_name(views) if has_views(X) else "X"
        if self.anchor_columns_:
            views = align_columns(views, {name: self.anchor_columns_})
        if not has_views(X) and hasattr(self, "feature_names_in_"):
            validate_data(self, get_source(views, name)[0], reset=False, skip_check_array=True)
        if (width := views.shape_of(name)[1]) != self.n_features_in_:
            raise ValueError(
                f"{f'View {name!r}' if has_views(X) else name} has {width} features, but "
                f"{type(self).__name__} is expecting {self.n_features_in_} features as input. "
                "Embed the samples with the anchor "
                f"model{'' if self.anchor_ is None else f', {self.anchor_!r}'}."
            )
        return RowReader.from_view(views, name, folded_width=self.folded_width_)

    def _find_anchor_name(self, X: Views) -> str:
        if self.anchor_ is None and len(X.embedding_names) != 1:
            raise ValueError(
                f"The regressor was fitted on a single array, so it cannot tell which of "
                f"{list(X.embedding_names)} is its anchor. Pass that array alone, or name it "
                "with anchor= before fitting."
            )
        (name,) = get_embedding_widths(X, None if self.anchor_ is None else [self.anchor_])
        return name

    def _predict_block(self, block: Float32Array) -> Float64Array:
        if isinstance(self.regressor_, StreamingRegressor):
            output = self.regressor_.predict_block(block)
        else:
            output = self.regressor_.predict(block)
        predicted = np.array(output, np.float64).reshape(len(block))
        predicted[find_zero_rows(block)] = 1
        return predicted


def _wrap_single_array(X: AnchorInput) -> Views:
    views = Views(X=X)
    check_embedding_shape(views.shape_of("X"), "X")
    return views


def _can_measure(scorer: BaseEstimator | None, X: AnchorInput) -> bool:
    if scorer is None or not has_views(X):
        return False
    return set(getattr(scorer, "view_names_", ())) <= set(as_views(X).names)


def _check_disagreement(y: Any, name: str, X: Any, n_rows: int) -> Float64Array:
    if y is None:
        raise ValueError(
            f"These rows cannot be measured, so {name} must give their disagreement. To have it "
            "measured, pass views of the same samples from every compared model."
        )
    if hasattr(X, "iloc") and hasattr(y, "iloc"):
        check_same_order({"X": X.index, name: y.index})
    values = column_or_1d(to_real_numbers(y, name), warn=True).astype(np.float64)
    if len(values) != n_rows:
        raise ValueError(
            f"{name} must have one value for each of {n_rows} rows, got {len(values)}."
        )
    invalid_rows = np.flatnonzero(~(np.abs(values - 0.5) <= 0.5 + _TARGET_TOLERANCE))
    if len(invalid_rows):
        raise ValueError(
            f"{name} must be disagreement, 1 - agreement, in [0, 1] with no NaN or infinity, but "
            f"row {invalid_rows[0]} is {values[invalid_rows[0]]}. Class labels are not needed."
        )
    return values.clip(0, 1)


def _replace_default(
    estimator: BaseEstimator, parameter: str, default: object, get_value: Callable[[], object]
) -> None:
    """Set each ``parameter``, nested ones included, whose value is ``default``."""
    for name, value in estimator.get_params().items():
        if name.rpartition("__")[2] == parameter and value == default:
            estimator.set_params(**{name: get_value()})
