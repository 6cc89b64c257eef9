"""Correct a digit classifier, flag its errors, and catch inputs that are not digits.

    python examples/quickstart.py

Needs the vision and plots extras, and writes quickstart.png. The first run downloads ResNet-18.
The digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import pearsonr
from sklearn.datasets import load_digits, load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import rashomon_rep as rr
from rashomon_rep.encoders import MultiViewEncoder
from rashomon_rep.metrics import failure_auroc

LABELED_COUNT = 80
POOL, CALIBRATION, NEW, OOD = slice(700), slice(700, 1100), slice(1100, 1500), slice(1500, 1550)
FIGURE_COLUMNS = 8


def load_images() -> tuple[np.ndarray, np.ndarray]:
    """Return 8 x 8 digits followed by patches of a photograph, and the digits' labels."""
    digits = load_digits()
    rows = np.random.default_rng(0).permutation(len(digits.target))[: OOD.start]
    photo = load_sample_image("china.jpg").mean(axis=2)[::8, ::8] / 255
    patches = extract_patches_2d(photo, (8, 8), max_patches=OOD.stop - OOD.start, random_state=0)
    return np.concatenate([digits.images[rows] / 16, patches]), digits.target[rows]


def plot_examples(images: np.ndarray, table: dict[str, np.ndarray]) -> None:
    """Draw evenly spaced inputs of each outcome, whether or not the outcome is correct."""
    original = table["predicted_label"]
    suggested = table["suggested_label"]
    is_ood = table["reason"] == "ood"
    outcomes = {
        "accepted": (~table["is_flagged"], original),
        "flagged, with\nanother label": (
            table["is_flagged"] & (suggested != original) & ~is_ood,
            [f"{before} → {after}" for before, after in zip(original, suggested, strict=True)],
        ),
        "out of\ndistribution": (is_ood, [f"{label} → none" for label in original]),
    }
    figure, grid = plt.subplots(len(outcomes), FIGURE_COLUMNS, figsize=(8, 3.3), layout="tight")
    plt.setp(grid, xticks=[], yticks=[], frame_on=False)
    for axes, (outcome, (is_member, titles)) in zip(grid, outcomes.items(), strict=True):
        axes[0].set_ylabel(outcome, rotation=0, ha="right", va="center")
        rows = np.flatnonzero(is_member)
        for ax, row in zip(axes, rows[:: max(1, len(rows) // FIGURE_COLUMNS)], strict=False):
            ax.imshow(images[row], cmap="gray_r")
            ax.set_title(titles[row], fontsize=10)
    figure.savefig("quickstart.png")


def main() -> None:
    images, y = load_images()
    pixels = images.reshape(len(images), -1)
    classifier = LogisticRegression().fit(pixels[:LABELED_COUNT], y[:LABELED_COUNT])
    print(f"1. Embed {len(images):,} images. The classifier saw {LABELED_COUNT} labeled digits.")
    X = MultiViewEncoder(["resnet18"]).transform(images)
    X = X.assign(pixels=pixels, logits=classifier.decision_function(pixels))

    print(f"\n2. Correct it, with {POOL.stop} unlabeled and {len(y[CALIBRATION])} labeled digits.")
    probabilities = {"classifier": classifier.predict_proba(pixels[NEW])}
    for estimator_type in (rr.AgreementTemperatureScaler, rr.NeighborhoodCalibrator):
        estimator = estimator_type(reference=X[POOL], anchor="pixels")
        estimator.fit(X[CALIBRATION], y[CALIBRATION])
        probabilities[estimator_type.__name__] = estimator.predict_proba(X[NEW])
    print(f"   {'':28}accuracy  log-loss")
    for name, proba in probabilities.items():
        accuracy = np.mean(proba.argmax(axis=1) == y[NEW])
        print(f"   {name:28}{accuracy:8.1%}{log_loss(y[NEW], proba):10.3f}")

    print(
        f"\n3. Flag its predictions on {len(y[NEW])} new digits, and {len(X[OOD])} photo patches."
    )
    detector = rr.FailureDetector(X[POOL], anchor="pixels").fit(X[CALIBRATION], y[CALIBRATION])
    all_rows = detector.diagnose_predictions(X[NEW.start :])
    table = {name: column[: len(y[NEW])] for name, column in all_rows.items()}
    correct, is_flagged = table["predicted_label"] == y[NEW], table["is_flagged"]
    print(
        f"   {np.sum(is_flagged & ~correct)} of its {np.sum(~correct)} errors on digits are "
        f"flagged, and {np.sum(is_flagged & correct)} of its {correct.sum()} correct predictions."
    )
    print(f"   Reasons: {dict(Counter(table['reason'][is_flagged].tolist()))}")
    softmax_auroc = failure_auroc(correct, probabilities["classifier"].max(axis=1))
    detector_auroc = failure_auroc(correct, table["correct_proba"])
    print(f"   Failure AUROC: softmax {softmax_auroc:.1%}, FailureDetector {detector_auroc:.1%}")
    ood_count = np.sum(all_rows["reason"][len(y[NEW]) :] == "ood")
    print(f"   {ood_count} of the patches are flagged as out of distribution.")

    print("\n4. Measure the two embeddings' disagreement, and predict it from one of them.")
    scorer = rr.NeighborhoodAgreement(20, anchor="resnet18").fit(X[POOL])
    regressor = rr.DisagreementRegressor(scorer, random_state=0).fit(X[POOL])
    predicted, measured = regressor.predict(X[NEW]["resnet18"]), 1 - scorer.score_samples(X[NEW])
    print(f"   Pearson r on the new digits: {pearsonr(predicted, measured).statistic:.2f}")

    plot_examples(images[NEW.start :], all_rows)
    print("\nWrote quickstart.png.")


if __name__ == "__main__":
    main()
