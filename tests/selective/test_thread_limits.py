"""The thread limits during and after a call."""

from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB
from threadpoolctl import threadpool_info

from rashomon_rep import SelectiveClassifier
from rashomon_rep._evidence import OodModel


def get_blas_limits():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


def test_one_row_is_scored_with_one_blas_thread_and_the_limit_is_restored(monkeypatch):
    X, y = load_digits(return_X_y=True)
    classifier = GaussianNB(var_smoothing=0.01).fit(X[:600], y[:600])
    model = SelectiveClassifier(classifier, [], reference=X[:600]).fit(X[600:1200], y[600:1200])
    original_limits = get_blas_limits()
    observed_limits = []
    predict = OodModel.predict

    def record_limits(*arguments):
        observed_limits.append(get_blas_limits())
        return predict(*arguments)

    monkeypatch.setattr(OodModel, "predict", record_limits)
    model.diagnose_predictions(X[-1:])
    # Other tests may load a BLAS library that the package does not use, which keeps its limit.
    assert [min(limits) for limits in observed_limits] == [1]
    assert get_blas_limits() == original_limits
