import pytest
import torch
from torch.nn.functional import linear

from rashomon_rep.encoders import onednn
from tests.encoders.samples import assert_close

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def forced_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "_is_onednn_faster", lambda: True)
    with torch.no_grad():
        yield


def test_products_of_any_shape_and_layout_match_float64(rng):
    for _ in range(300):
        width, output_count = rng.choice([1, 2, 7, 16, 33, 64], size=2).tolist()
        rows = rng.integers(1, 20, size=rng.integers(0, 4)).tolist()
        inputs = torch.randn(*rows, 2 * width)[..., ::2]
        if rng.random() < 0.5:
            inputs = torch.randn(width, *rows).movedim(0, -1)
        weight = torch.randn(output_count, width)
        if rng.random() < 0.5:
            weight = torch.randn(width, output_count).T
        biases = [
            torch.randn(2 * output_count)[::2],
            torch.randn(output_count),
            torch.randn(1),
            None,
        ]
        bias = biases[rng.integers(4)]
        with onednn.use_onednn_linear():
            actual = linear(inputs, weight, bias)
        expected = inputs.double() @ weight.double().T + (0 if bias is None else bias)
        assert_close(actual, expected)


def test_onednn_is_used_only_for_float32():
    layer, inputs = torch.nn.Linear(8, 4), torch.randn(32, 8)

    def is_onednn_used():
        with torch.autograd.profiler.profile() as profile, onednn.use_onednn_linear():
            layer(inputs)
        return any("mkldnn_linear" in event.name for event in profile.function_events)

    assert is_onednn_used()
    with torch.autocast("cpu"):
        assert not is_onednn_used()
    layer, inputs = layer.double(), inputs.double()
    assert not is_onednn_used()
