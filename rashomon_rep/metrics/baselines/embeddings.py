"""Baseline confidences that compare a sample's embedding with training rows."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from rashomon_rep._classifier import check_aligned, encode_labels, read_labels, sum_by_class
from rashomon_rep._utils import (
    ArrayInput,
    Float64Array,
    IndexArray,
    check_choice,
    check_embedding_shape,
    check_integer,
    get_thread_count,
    get_working_bytes,
    make_row_slices,
    normalize_rows,
    run_in_threads,
    to_real_numbers,
)

type _Rows = NDArray[np.floating]

_QUERIES_PER_BLOCK = 512
# Added to both covariances, as a multiple of the mean variance, so that they are invertible.
_COVARIANCE_RIDGE = 1e-4


class _EmbeddingBaseline(BaseEstimator):
    def _read_rows(self, X: ArrayInput) -> _Rows:
        return normalize_rows(X, "X")

    def _read_training_set(self, X: ArrayInput, y: ArrayInput) -> tuple[_Rows, IndexArray]:
        rows = self._read_rows(X)
        classes, targets = np.unique(read_labels(y, "y", len(rows)), return_inverse=True)
        check_aligned(X=X, y=y)
        if len(classes) < 2:
            raise ValueError(f"y must contain at least 2 classes, got {len(classes)} class.")
        self.classes_ = classes
        self.n_features_in_ = rows.shape[1]
        return rows, targets

    def _read_query_rows(self, X: ArrayInput) -> _Rows:
        check_is_fitted(self)
        rows = self._read_rows(X)
        if rows.shape[1] != self.n_features_in_:
            raise ValueError(f"X must have width {self.n_features_in_}, got {rows.shape[1]}.")
        return rows

    def _read_queries(self, X: ArrayInput, predicted: ArrayInput) -> tuple[_Rows, IndexArray]:
        """Return the rows and the predicted classes, with -1 for a class absent from fit."""
        rows = self._read_query_rows(X)
        check_aligned(X=X, predicted=predicted)
        classes = self.classes_
        return rows, encode_labels(predicted, classes, len(rows), "predicted", allow_unknown=True)


class PrototypeScore(_EmbeddingBaseline):
    """Cosine similarity to the predicted class's mean, minus that to the nearest other mean.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    prototypes_ : ndarray of shape (n_classes, width)
        The direction of the mean of each class's normalized rows.
    """

    def fit(self, X: ArrayInput, y: ArrayInput) -> Self:
        """Fit on training embeddings of shape (n_samples, width) and their labels."""
        rows, targets = self._read_training_set(X, y)
        weights = np.ones(len(rows), np.float32)
        sums = sum_by_class(rows, targets[:, None], weights, len(self.classes_)).astype(np.float64)
        self.prototypes_ = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-30)
        return self

    def score_samples(self, X: ArrayInput, predicted: ArrayInput) -> Float64Array:
        """Return the confidence in each predicted label, from -2 to 2, of shape (n_samples,).

        A class that had no training rows scores -2.
        """
        rows, columns = self._read_queries(X, predicted)
        scores = np.empty(len(rows))

        def score_block(block: slice) -> None:
            similarities = rows[block] @ self.prototypes_.T
            selected = np.arange(len(similarities)), columns[block]
            predicted_similarity = similarities[selected]
            similarities[selected] = -np.inf
            scores[block] = predicted_similarity - similarities.max(axis=1)

        run_in_threads(score_block, make_row_slices(len(rows), _QUERIES_PER_BLOCK))
        return np.where(columns < 0, -2.0, scores)


class TrustScore(_EmbeddingBaseline):
    """Distance to the nearest row of another class, over that to the predicted class's nearest.

    Every training row is kept: there is no density filter.

    Parameters
    ----------
    metric : {"euclidean", "cosine"}, default="euclidean"
        ``"cosine"`` scales each row to length 1 first.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    """

    def __init__(self, metric: str = "euclidean") -> None:
        self.metric = metric

    def fit(self, X: ArrayInput, y: ArrayInput) -> Self:
        """Fit on training embeddings of shape (n_samples, width) and their labels."""
        rows, targets = self._read_training_set(X, y)
        self.rows_ = rows[targets.argsort(kind="stable")]
        self.class_starts_ = np.concatenate([[0], np.bincount(targets).cumsum()])
        # Centering and scaling avoid cancellation in the float32 product.
        self.centre_ = rows.mean(axis=0, dtype=np.float64).astype(rows.dtype)
        spreads = rows.max(axis=0) - self.centre_, self.centre_ - rows.min(axis=0)
        self.scale_ = float(np.max(spreads)) or 1.0
        self._search_rows = self._make_search_rows()
        return self

    def score_samples(self, X: ArrayInput, predicted: ArrayInput) -> Float64Array:
        """Return the confidence in each predicted label, from 0 up, of shape (n_samples,).

        A class that had no training rows scores 0.
        """
        rows, columns = self._read_queries(X, predicted)
        scores = np.zeros(len(rows))
        order = columns.argsort()[np.count_nonzero(columns < 0) :]

        def score_block(block: slice) -> None:
            indices = order[block]
            queries = rows[indices].astype(np.float64)
            inside, outside = (
                np.linalg.norm(queries - self.rows_[nearest], axis=1) / self.scale_ + 1e-12
                for nearest in self._find_nearest_rows(queries, columns[indices])
            )
            scores[indices] = outside / inside

        if not hasattr(self, "_search_rows"):  # A saved file holds the rows only once.
            self._search_rows = self._make_search_rows()
        max_rows = get_working_bytes() // (4 * len(self.rows_) * get_thread_count())
        run_in_threads(score_block, make_row_slices(len(order), min(max_rows, _QUERIES_PER_BLOCK)))
        return scores

    def _make_search_rows(self) -> NDArray[np.float32]:
        augmented = np.empty((len(self.rows_), self.rows_.shape[1] + 1), np.float32)
        scaled = np.divide(self.rows_ - self.centre_, self.scale_, out=augmented[:, :-1])
        augmented[:, -1] = -np.vecdot(scaled, scaled) / 2
        return augmented

    def _find_nearest_rows(self, queries: Float64Array, columns: IndexArray) -> list[IndexArray]:
        """Return the nearest rows inside and outside each predicted class, which must be sorted."""
        augmented = np.ones((len(queries), queries.shape[1] + 1), np.float32)
        augmented[:, :-1] = (queries - self.centre_) / self.scale_
        similarities = augmented @ self._search_rows.T
        nearest_in_class = np.empty(len(queries), np.intp)
        groups = np.unique(columns, return_index=True, return_counts=True)
        for column, first, count in zip(*groups, strict=True):
            start, stop = self.class_starts_[column : column + 2]
            in_class = similarities[first : first + count, start:stop]
            nearest_in_class[first : first + count] = start + in_class.argmax(axis=1)
            in_class[:] = -np.inf
        return [nearest_in_class, similarities.argmax(axis=1)]

    def _read_rows(self, X: ArrayInput) -> _Rows:
        if check_choice("metric", self.metric, ("euclidean", "cosine")) == "cosine":
            return normalize_rows(X, "X")
        rows = to_real_numbers(X, "X")
        check_embedding_shape(rows.shape, "X")
        if not (is_finite := np.isfinite(rows).all(axis=1)).all():
            raise ValueError(f"Row {is_finite.argmin()} of X contains NaN or infinity. Drop it.")
        return rows.astype(np.result_type(rows, np.float32), copy=False)


class NearestNeighborScore(_EmbeddingBaseline):
    """Minus the cosine distance to the k-th nearest training row. It is low on OOD samples.

    Parameters
    ----------
    n_neighbors : int, default=1
    """

    def __init__(self, n_neighbors: int = 1) -> None:
        self.n_neighbors = n_neighbors

    def fit(self, X: ArrayInput, y: ArrayInput | None = None) -> Self:
        """Store training embeddings of shape (n_samples, width). ``y`` is ignored."""
        rows = self._read_rows(X)
        if check_integer("n_neighbors", self.n_neighbors) > len(rows):
            raise ValueError(
                f"n_neighbors must be at most n_samples={len(rows)}, got {self.n_neighbors}."
            )
        self.rows_ = rows
        self.n_features_in_ = rows.shape[1]
        return self

    def score_samples(self, X: ArrayInput, predicted: ArrayInput | None = None) -> Float64Array:
        """Return the confidence in each sample, from -2 to 0. ``predicted`` is ignored."""
        rows = self._read_query_rows(X)
        scores = np.empty(len(rows))
        rank = -self.n_neighbors

        def score_block(block: slice) -> None:
            similarities = rows[block] @ self.rows_.T
            if self.n_neighbors == 1:  # Several times faster than a partition.
                nearest = similarities.argmax(axis=1)
            else:
                nearest = similarities.argpartition(rank, axis=1)[:, rank]
            offsets = rows[block].astype(np.float64) - self.rows_[nearest]
            # The squared distance of unit rows is twice their cosine distance.
            scores[block] = -np.vecdot(offsets, offsets) / 2

        max_rows = get_working_bytes() // (12 * len(self.rows_) * get_thread_count())
        run_in_threads(score_block, make_row_slices(len(rows), min(max_rows, _QUERIES_PER_BLOCK)))
        return scores


class RelativeMahalanobisScore(_EmbeddingBaseline):
    """Squared Mahalanobis distance to the overall mean, minus that to the nearest class mean.

    The first uses the total covariance, and the second the within-class covariance, both of unit
    rows. It is low on OOD samples.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    mean_ : ndarray of shape (width,)
    class_means_ : ndarray of shape (n_classes, width)
    precision_, within_precision_ : ndarray of shape (width, width)
        The inverses of the total and the within-class covariance.
    """

    def fit(self, X: ArrayInput, y: ArrayInput) -> Self:
        """Fit on training embeddings of shape (n_samples, width) and their labels."""
        rows, targets = self._read_training_set(X, y)
        self.mean_ = rows.mean(axis=0, dtype=np.float64)
        centered = rows - self.mean_
        weights = (1 / np.bincount(targets))[targets].astype(np.float32)
        offsets = sum_by_class(
            centered.astype(np.float32), targets[:, None], weights, len(self.classes_)
        )
        self.class_means_ = self.mean_ + offsets
        total, within = (
            part.T @ part / len(rows) for part in (centered, centered - offsets[targets])
        )
        ridge = _COVARIANCE_RIDGE * (total.diagonal().mean() or 1) * np.eye(len(total))
        self.precision_ = np.linalg.inv(total + ridge)
        self.within_precision_ = np.linalg.inv(within + ridge)
        return self

    def score_samples(self, X: ArrayInput, predicted: ArrayInput | None = None) -> Float64Array:
        """Return the confidence in each sample. ``predicted`` is ignored."""
        rows = self._read_query_rows(X)
        scores = np.empty(len(rows))
        offsets = self.class_means_ - self.mean_
        directions = offsets @ self.within_precision_
        squared_norms = np.vecdot(directions, offsets)
        difference = self.precision_ - self.within_precision_

        def score_block(block: slice) -> None:
            centered = rows[block] - self.mean_
            class_terms = 2 * centered @ directions.T - squared_norms
            scores[block] = np.vecdot(centered @ difference, centered) + class_terms.max(axis=1)

        run_in_threads(score_block, make_row_slices(len(rows), _QUERIES_PER_BLOCK))
        return scores
