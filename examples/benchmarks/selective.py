"""SelectiveClassifier on Banking77's texts: acceptance under max_risk, and latency.

    python examples/benchmarks/selective.py DIRECTORY [--cache-dir CACHE]

DIRECTORY holds ``texts.csv``, with the columns text and category, and ``is_train.npy``.
Needs the text extra.
"""

import argparse
import csv
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

from rashomon_rep import SelectiveClassifier
from rashomon_rep.encoders import get_encoder

MAX_RISK = 0.03
CALIBRATION_SIZE = 2000
SPLIT_COUNT = 5
TIMED_TEXT_COUNT = 200

type Texts = tuple[np.ndarray, np.ndarray]


def load_texts(directory: Path) -> tuple[Texts, Texts]:
    with (directory / "texts.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    texts, labels = np.array(rows, object).T
    is_train = np.load(directory / "is_train.npy").astype(bool)
    return (texts[is_train], labels[is_train]), (texts[~is_train], labels[~is_train])


def print_acceptance(name: str, model: SelectiveClassifier, test: Texts) -> None:
    texts, labels = test
    results = []
    for seed in range(SPLIT_COUNT):
        order = np.random.default_rng(seed).permutation(len(texts))
        calibration, scored = np.split(order, [CALIBRATION_SIZE])
        model.fit(texts[calibration], labels[calibration])
        table = model.diagnose_predictions(texts[scored])
        is_correct = table["predicted_label"] == labels[scored]
        is_accepted = ~table["is_flagged"]
        risk = np.sum(is_accepted & ~is_correct) / max(1, is_accepted.sum())
        results.append([is_correct.mean(), is_accepted.mean(), risk])
    accuracy, accepted, risk = 100 * np.transpose(results)
    print(
        f"| {name} | {accuracy.mean():.1f} | {accepted.mean():.1f} "
        f"({accepted.min():.1f} to {accepted.max():.1f}) | {risk.mean():.1f} |",
        flush=True,
    )


def print_latency(model: SelectiveClassifier, pipeline: Pipeline, texts: np.ndarray) -> None:
    encoder = model.encoders["minilm"]
    calls: dict[str, Callable[[list[str]], object]] = {
        "encoder and estimator": lambda X: (encoder.transform(X), pipeline.predict_proba(X)),
        "diagnose_predictions": model.diagnose_predictions,
    }
    seconds = np.empty((TIMED_TEXT_COUNT, len(calls), 2))
    # Alternate in blocks, because one call's idle threads would slow the other's next call.
    for rows in np.array_split(range(TIMED_TEXT_COUNT), 5):
        for column, call in enumerate(calls.values()):
            time.sleep(0.3)
            for row in rows:
                start = np.array([time.perf_counter(), time.process_time()])
                call([texts[row]])
                seconds[row, column] = [time.perf_counter(), time.process_time()] - start
    medians = 1000 * np.median(seconds, axis=0)
    print(f"\nOne text, median of {TIMED_TEXT_COUNT}, pool of {len(model.reference):,}")
    for name, (elapsed, cpu) in zip(calls, medians, strict=True):
        print(f"  {name:24}{elapsed:6.1f} ms elapsed{cpu:6.1f} ms CPU")
    elapsed_ratio, cpu_ratio = medians[1] / medians[0]
    print(f"  {'ratio':24}{elapsed_ratio:6.2f}{cpu_ratio:17.2f}")


def run_benchmark(directory: Path, cache_directory: Path) -> None:
    (pool, pool_labels), test = load_texts(directory)
    vectorizer = TfidfVectorizer(sublinear_tf=True)
    pipeline = make_pipeline(vectorizer, LogisticRegression(alpha=0.1, max_iter=300))
    pipeline.fit(pool, pool_labels)
    model = SelectiveClassifier(
        pipeline,
        {"minilm": get_encoder("minilm")},
        reference=pool,
        max_risk=MAX_RISK,
        cache_dir=cache_directory,
    )
    print(f"The TF-IDF pipeline's accuracy: {pipeline.score(*test):.1%}")
    print(f"\nmax_risk={MAX_RISK}, {CALIBRATION_SIZE:,} calibration rows, {SPLIT_COUNT} splits")
    print("| | Accuracy, % | Accepted, % | Errors among those, % |\n|---|--:|--:|--:|")
    print_acceptance("unrefined", clone(model).set_params(refine_predictions=False), test)
    print_acceptance("default", model, test)
    print_acceptance("pool labels", clone(model).set_params(reference_labels=pool_labels), test)
    print_latency(model.set_params(cache_dir=None), pipeline, test[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cache-dir", type=Path, help="keeps the embeddings for later runs")
    arguments = parser.parse_args()
    # Banking77 repeats a few texts.
    warnings.filterwarnings("ignore", ".* calibration rows are (in the reference|duplicates)")
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(arguments.directory, arguments.cache_dir or Path(temporary_directory))


if __name__ == "__main__":
    main()
