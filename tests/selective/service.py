"""A new process that loads each saved model, predicts, takes feedback and saves it again."""

import pickle
import sys
from pathlib import Path

import rashomon_rep as rr
from tests.selective import tasks


def make_load_arguments(kind, bert_directory):
    encoders = [tasks.make_word_encoder()]
    arguments = {}
    if kind == "torch":
        encoders = [tasks.make_image_classifier(), tasks.make_pixel_encoder()]
    elif kind == "transformers":
        arguments["estimator"] = tasks.load_bert_pipeline(bert_directory)
    elif kind == "labels":
        arguments["estimator"] = tasks.predict_labels
    elif kind in ("decision_function", "predict_proba"):
        arguments["estimator"] = getattr(tasks.fit_text_pipeline(), kind)
    return arguments | {"torch_models": [(item.model, item.preprocess) for item in encoders]}


def serve_requests(directory, bert_directory):
    tables = {}
    for kind, (X, feedback) in pickle.loads((directory / "requests").read_bytes()).items():
        model = rr.load(directory / f"{kind}.first", **make_load_arguments(kind, bert_directory))
        before = model.diagnose_predictions(X)
        tables[kind] = before, model.add_reference(*feedback).diagnose_predictions(X)
        rr.save(model, directory / f"{kind}.second")
    (directory / "responses").write_bytes(pickle.dumps(tables))


if __name__ == "__main__":
    serve_requests(*map(Path, sys.argv[1:]))
