"""The estimators on a CUDA device: a real one if there is one, and always a simulated one."""

import pickle

import numpy as np
import pytest
import torch

import rashomon_rep as rr
from rashomon_rep._utils.device import resolve_device
from rashomon_rep.neighbors import CosineIndex, TorchBackend
from rashomon_rep.neighbors._gpu import support
from tests.brute_force import find_nearest
from tests.neighbors.backends import needs_cuda
from tests.simulated_cuda import install_simulated_cuda

POOL, HELD_OUT, NEW = slice(600), slice(600, 800), slice(800, None)


@pytest.fixture
def host_copy_sizes(monkeypatch):
    support.can_use_triton.cache_clear()
    yield install_simulated_cuda(monkeypatch)
    support.can_use_triton.cache_clear()


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_cuda)])
def cuda(request):
    if request.param == "simulated":
        request.getfixturevalue("host_copy_sizes")


@pytest.fixture
def labels(rng):
    return rng.integers(4, size=900)


@pytest.fixture
def views(rng, labels):
    latent = rng.normal(size=(4, 8))[labels] + rng.normal(size=(900, 8))
    a, b = (
        latent @ rng.normal(size=(8, width)) + rng.normal(size=(900, width)) for width in (200, 161)
    )
    logits = 2 * np.eye(4)[labels] + rng.normal(size=(900, 4))
    return rr.Views(a=a.astype(np.float32), b=b.astype(np.float16), logits=logits)


def to_cuda(X):
    return rr.Views({name: torch.tensor(array, device="cuda") for name, array in X.items()})


def make_scorer(measure, **options):
    is_set_measure = measure in ("overlap", "jaccard")
    scorer_class = rr.NeighborhoodAgreement if is_set_measure else rr.LatentAgreementScorer
    return scorer_class(5, measure=measure, **options)


MEASURES = ["overlap", "jaccard", "spearman", "ndcg", "ndcg_full", "cka", "cka_rbf"]


@pytest.mark.usefixtures("host_copy_sizes")
def test_simulated_device_rejects_what_a_gpu_rejects():
    on_device = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        on_device * 2 + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(on_device[:2])
    assert on_device.cpu().numpy().tolist() == [1, 1, 1]


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("measure", MEASURES)
def test_scores_match_the_cpu(measure, views):
    queries = views[570:630]
    queries = queries.assign(b=queries["b"] * (np.arange(60) != 40)[:, None])
    on_cpu = make_scorer(measure, device="cpu").fit(views[POOL])
    on_gpu = make_scorer(measure).fit(to_cuda(views[POOL]))
    expected = on_cpu.score_samples(queries)
    assert expected[40] == 0
    for X in (queries, to_cuda(queries)):
        np.testing.assert_allclose(on_gpu.score_samples(X), expected, atol=1e-6)
    np.testing.assert_allclose(on_gpu.transform_grid(), on_cpu.transform_grid(), atol=1e-6)


@pytest.mark.parametrize("measure", MEASURES)
def test_embeddings_are_not_copied_to_the_host(measure, views, host_copy_sizes):
    X = to_cuda(views)
    scorer = make_scorer(measure).fit(X[POOL])
    scorer.score_samples(X[:1])  # Reads a sample of the pool for its mean distance.
    host_copy_sizes.clear()
    scorer.score_samples(X[500:])
    scorer.transform_grid()
    # Neighbor lists, and 5 x 5 Gram matrices at most, against 361 entries in each embedding.
    assert 0 < sum(host_copy_sizes) < 1000 * 100


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("options", [{"product": "float32"}, {"device_memory": 1}], ids=str)
def test_float32_and_streamed_searches_are_exact(options, rng):
    index = CosineIndex(
        pool := rng.normal(size=(5003, 40)), backend=TorchBackend("cuda", **options)
    )
    assert index.device_rows is None
    np.testing.assert_array_equal(
        index.search(index.rows[:20], 6)[1], find_nearest(pool[:20], pool, 6)
    )


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("estimator_class", [rr.FailureDetector, rr.AgreementTemperatureScaler])
def test_calibration_matches_the_cpu(estimator_class, views, labels):
    def compute_scores(X):
        estimator = estimator_class(reference=X[POOL]).fit(X[HELD_OUT], labels[HELD_OUT])
        return estimator.score_samples(X[NEW])

    np.testing.assert_allclose(compute_scores(to_cuda(views)), compute_scores(views), atol=1e-4)


@pytest.mark.usefixtures("cuda")
def test_pickles_and_saved_files_hold_no_device_memory(views, tmp_path, monkeypatch):
    scorer = make_scorer("overlap", device="cuda").fit(views[POOL])
    expected, pickled = scorer.score_samples(views[NEW]), pickle.dumps(scorer)
    rr.save(scorer, tmp_path / "scorer")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for restored in (pickle.loads(pickled), rr.load(tmp_path / "scorer")):
        np.testing.assert_array_equal(restored.score_samples(views[NEW]), expected)
    assert b"torch" not in pickled


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (0, "all zeros")])
def test_invalid_pool_row_is_named(value, message, views):
    views["a"][7] = value
    with pytest.raises(ValueError, match=f"Row 7 of view 'a' .*{message}"):
        make_scorer("overlap").fit(to_cuda(views))


@pytest.mark.usefixtures("cuda")
def test_pool_is_a_copy_that_tracks_no_gradient(views):
    X = to_cuda(views[POOL])
    with torch.inference_mode():
        scorer = make_scorer("overlap").fit(X.assign(a=X["a"].requires_grad_()))
    expected = scorer.score_samples(views[NEW])
    X["b"].fill_(1)
    np.testing.assert_array_equal(scorer.score_samples(views[NEW]), expected)


@pytest.mark.usefixtures("host_copy_sizes")
def test_cuda_device_gets_the_index_of_the_calling_thread(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert resolve_device("cuda") == resolve_device("auto") == torch.device("cuda:1")


@pytest.mark.usefixtures("host_copy_sizes")
def test_gpu_older_than_the_torch_build_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (6, 1))
    assert resolve_device("auto").type != "cuda"
    with pytest.raises(ValueError, match=r"compute capability \(6, 1\)"):
        resolve_device("cuda")
