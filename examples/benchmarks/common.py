"""The settings, the stack baseline and the timing functions that the benchmarks share."""

import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from rashomon_rep import Views

type Call = Callable[[], object]

CALIBRATION_ROWS = 1000
# By name: the directory, the files of the classifier's embedding and logits, and the other views.
SETTINGS = frozendict(
    {
        "cifar10-weak": ("cifar10", "classifier", "logits", ("dinov2-small", "resnet18")),
        "cifar10-strong": ("cifar10-resnet56", "classifier", "logits", ("dinov2-small",)),
        "cifar100": ("cifar100", "classifier", "logits", ("dinov2-small",)),
        "banking77-weak": ("banking77", "classifier", "logits", ("minilm", "mpnet")),
        "banking77-strong": ("banking77", "tuned", "tuned-logits", ("minilm", "mpnet")),
    }
)
_REMOVED_CLASS_COUNT = 17
_PROBE_ALPHA = 0.2


class Split(NamedTuple):
    X: Views
    y: np.ndarray

    def take(self, rows: slice | np.ndarray) -> Split:
        return Split(self.X[rows], self.y[rows])


def load_splits(directory: str | Path) -> tuple[Split, Split]:
    """Return the training and test rows of a directory of row-aligned ``.npy`` files.

    ``labels.npy`` holds the classes and ``is_train.npy`` the split. Every other file is a view.
    """
    arrays = {
        path.stem: np.load(path, mmap_mode="r") for path in sorted(Path(directory).glob("*.npy"))
    }
    if missing := sorted({"labels", "is_train"} - arrays.keys()):
        raise SystemExit(
            f"{directory} must contain {' and '.join(f'{name}.npy' for name in missing)}. "
            "examples/papers/embed.py writes such a directory."
        )
    labels = np.array(arrays.pop("labels"))
    is_train = np.array(arrays.pop("is_train"), bool)
    all_rows = Split(Views(arrays), labels)
    return all_rows.take(is_train), all_rows.take(~is_train)


class Setting(NamedTuple):
    """Rows with the views ``classifier``, the foundation views and ``logits``, in that order."""

    pool: Split
    test: Split
    ood: Views | None = None

    def split(
        self, calibration_size: int = CALIBRATION_ROWS, seed: int | None = None
    ) -> tuple[Split, Split]:
        """Return the calibration rows and the scored rows. Without a seed, the first calibrate."""
        order = np.arange(len(self.test.y))
        if seed is not None:
            np.random.default_rng(seed).shuffle(order)
        return self.test.take(order[:calibration_size]), self.test.take(order[calibration_size:])


def load_setting(root: str | Path, name: str, ood_directory: str = "unknown") -> Setting:
    """Return one of ``SETTINGS``. ``ood`` holds the rows of ``ood_directory``, if it exists."""
    directory, anchor, logits, others = SETTINGS[name]
    files = {"classifier": anchor} | {view: view for view in others} | {"logits": logits}
    pool, test = (
        Split(Views({view: X[file] for view, file in files.items()}), y)
        for X, y in load_splits(Path(root, directory))
    )
    if not (path := Path(root, directory, ood_directory)).is_dir():
        return Setting(pool, test)
    ood = Views({view: np.load(path / f"{file}.npy") for view, file in files.items()})
    return Setting(pool, test, ood)


def load_open_set_setting(root: str | Path, seed: int = 0) -> Setting:
    """Return Banking77 without 17 random classes, whose test rows are the OOD rows.

    The classifier is a probe on ``minilm``, trained on the other classes.
    """
    pool, test = load_splits(Path(root, "banking77"))
    classes = np.sort(np.random.default_rng(seed).permutation(77)[_REMOVED_CLASS_COUNT:])
    pool = pool.take(np.isin(pool.y, classes))
    probe = fit_probe(pool.X["minilm"], pool.y)

    def relabel_split(split: Split) -> Split:
        anchor = split.X["minilm"]
        logits = probe.decision_function(anchor.astype(np.float32))
        X = Views(classifier=anchor, mpnet=split.X["mpnet"], logits=logits)
        return Split(X, classes.searchsorted(split.y))

    is_known = np.isin(test.y, classes)
    test = relabel_split(test)
    return Setting(relabel_split(pool), test.take(is_known), test.X[~is_known])


def fit_probe(rows: np.ndarray, labels: np.ndarray) -> Pipeline:
    """Return a logistic regression on the centered unit rows."""
    regression = LogisticRegression(alpha=_PROBE_ALPHA, max_iter=500)
    probe = make_pipeline(Normalizer(), StandardScaler(with_std=False), regression)
    return probe.fit(rows.astype(np.float32), labels)


class Stack:
    """A non-negative weighted sum of the log-probabilities of the classifier and of probes.

    The constructor trains one probe on each foundation view of the pool, on ``labels`` or else on
    the predicted classes. ``fit`` sets the weights, so it can be repeated on other rows.
    """

    def __init__(self, pool: Views, labels: np.ndarray | None = None) -> None:
        labels = pool["logits"].argmax(axis=1) if labels is None else labels
        self.probes = {name: fit_probe(pool[name], labels) for name in pool.embedding_names[1:]}

    def fit(self, X: Views, y: np.ndarray) -> Self:
        terms = self._compute_terms(X)
        observed = terms[np.arange(len(y)), y].mean(axis=0)

        def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_proba = log_softmax(terms @ weights, axis=1)
            expected = np.einsum("nc,ncs->s", np.exp(log_proba), terms) / len(y)
            return -log_proba[np.arange(len(y)), y].mean(), expected - observed

        start = np.full(len(observed), 1 / len(observed))
        self.weights = minimize(compute_loss, start, jac=True, bounds=[(0, None)] * len(start)).x
        return self

    def predict_proba(self, X: Views) -> np.ndarray:
        return softmax(self._compute_terms(X) @ self.weights, axis=1)

    def _compute_terms(self, X: Views) -> np.ndarray:
        scores = [probe.decision_function(X[name]) for name, probe in self.probes.items()]
        return log_softmax(np.stack([X["logits"], *scores], axis=2, dtype=np.float64), axis=1)


def sort_names_by_width(X: Views) -> list[str]:
    """Return the embedding names, widest first."""
    return sorted(X.embedding_names, key=lambda name: -X.shape_of(name)[1])


def make_mixup_rows(rows: ArrayLike, row_count: int, seed: int = 0) -> np.ndarray:
    """Return ``row_count`` convex combinations of three random rows, to simulate a larger set."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet([1.5, 1, 0.5], row_count).astype(np.float32)
    rows = np.asarray(rows, np.float32)
    return sum(
        weight[:, None] * rows[rng.integers(len(rows), size=row_count)] for weight in weights.T
    )


def measure_min_seconds(
    calls: Mapping[str, Call], repeats: int = 3, pause_seconds: float = 0.0
) -> dict[str, float]:
    """Alternate the calls ``repeats`` times, and return the minimum duration of each.

    ``pause_seconds`` lets one library's spinning threads sleep before the next call is timed.
    """
    min_seconds = dict.fromkeys(calls, float("inf"))
    for _ in range(repeats):
        for name, call in calls.items():
            time.sleep(pause_seconds)
            start = time.perf_counter()
            call()
            min_seconds[name] = min(min_seconds[name], time.perf_counter() - start)
    return min_seconds


def print_timings(title: str, calls: Iterable[tuple[str, Call]]) -> None:
    """Time the named calls in order, so that a call may depend on an earlier ``fit``."""
    print(f"\n{title}")
    for name, call in calls:
        print(f"  {name:44}{1000 * measure_min_seconds({name: call})[name]:10,.1f} ms", flush=True)
