"""A classifier's output: logits, labels, per-sample columns and temperatures."""

from rashomon_rep._classifier.columns import (
    LabelArray,
    Weights,
    as_array,
    as_column,
    as_numbers,
    check_aligned,
    check_fraction,
    check_outcomes,
    check_unit_interval,
    check_weights,
)
from rashomon_rep._classifier.labels import (
    check_class_order,
    check_classes,
    encode_labels,
    read_labels,
    sum_by_class,
)
from rashomon_rep._classifier.logits import (
    Logits,
    check_logits,
    check_probabilities,
    compute_log_sum_exp,
    compute_top_log_odds,
    compute_top_logits,
    compute_top_probability,
    log_softmax,
    map_rows,
    read_raw_scores,
    softmax,
    subtract_row_maxima,
    sum_rows,
)
from rashomon_rep._classifier.output_sources import (
    check_classifier,
    drop_raw_input,
    find_anchor,
    is_raw_input,
)
from rashomon_rep._classifier.reader import CalibrationSet, ClassifierReader
from rashomon_rep._classifier.temperature import TemperatureLoss, solve_newton_step
