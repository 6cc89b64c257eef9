"""TorchEncoder finds the features and the logits, for each form of a forward method's output."""

from collections import namedtuple

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.transforms import v2

from rashomon_rep.encoders import TorchEncoder
from tests.encoders.samples import Net, assert_close, to_tensor

NamedOutput = namedtuple("NamedOutput", ["aux_logits", "logits"])


class ConfigurableNet(nn.Module):
    """Returns ``compute_output(self, features)``."""

    def __init__(self, compute_output, class_count=3):
        super().__init__()
        self.compute_output = compute_output
        self.body = Net().body
        self.fc = nn.Linear(12, class_count)
        self.aux = nn.Sequential(nn.Linear(12, 7), nn.Linear(7, class_count))
        self.projection = nn.Linear(12, 5)
        self.down = nn.Linear(12, 2, bias=False)
        self.up = nn.Linear(2, class_count, bias=False)
        self.prototypes = nn.Parameter(torch.randn(4, 5))

    def forward(self, images):
        return self.compute_output(self, self.body(images))


def assert_views_match(model, images, compute_logits, **options):
    with torch.no_grad():
        features = model.eval().body(torch.stack([to_tensor(image) for image in images]))
        logits = compute_logits(model, features)
    # With 11 images, the last batch has one.
    views = TorchEncoder(model, to_tensor, batch_size=5, **options).transform(images)
    assert_close(views["features"], features)
    assert_close(views["logits"], logits)


FORWARD_VARIANTS = {
    "features first": lambda net, x: (x, net.fc(x)),
    "logits first": lambda net, x: [net.fc(x), x],
    "normalized features": lambda net, x: (nn.functional.normalize(x), net.fc(x)),
    "loss and labels": lambda net, x: (x.sum(), net.fc(x).argmax(dim=1), net.fc(x)),
    "probabilities too": lambda net, x: ((logits := net.fc(x)).softmax(dim=1), logits),
    "dict": lambda net, x: {"embedding": x, "scores": net.fc(x)},
    "named tuple": lambda net, x: NamedOutput(logits=net.fc(x), aux_logits=net.aux(x)),
    "unreturned head": lambda net, x: (net.fc(x), net.aux(x))[0],
    "log-softmax": lambda net, x: net.fc(x).log_softmax(dim=1),
    "sigmoid and squeeze": lambda net, x: net.fc(x).sigmoid().squeeze(),
    "squeeze": lambda net, x: net.fc(x).squeeze(),
    "squeezed features": lambda net, x: net.fc(x.squeeze()),
    "singleton axis": lambda net, x: net.fc(x[:, None]),
    "keyword argument": lambda net, x: net.fc(input=x),
}


@pytest.mark.parametrize("variant", FORWARD_VARIANTS)
@pytest.mark.parametrize("head", [None, "fc"])
@pytest.mark.parametrize("class_count", [1, 3])
def test_logits_are_the_result_of_the_head(variant, head, class_count, images):
    model = ConfigurableNet(FORWARD_VARIANTS[variant], class_count)
    assert_views_match(model, images, lambda net, x: net.fc(x), head=head)


ADJUSTED_HEADS = {
    "adapter last": lambda net, x: net.fc(x) + net.up(net.down(x)),
    "adapter first": lambda net, x: net.up(net.down(x)) + net.fc(x),
    "nonlinear adapter": lambda net, x: net.fc(x) + net.up(net.down(x).tanh()),
    "functional base": lambda net, x: x @ net.fc.weight.T + net.up(net.down(x)),
    "temperature": lambda net, x: net.fc(x) / 2,
    "temperature, unreturned head": lambda net, x: (net.fc(x) / 2, net.aux(x))[0],
}


@pytest.mark.parametrize("name", ADJUSTED_HEADS)
@pytest.mark.parametrize("class_count", [2, 3])
def test_features_are_the_input_of_an_adjusted_head(name, class_count, images):
    model = ConfigurableNet(ADJUSTED_HEADS[name], class_count)
    assert_views_match(model, images, ADJUSTED_HEADS[name])


def test_softmax_after_an_adapter_gives_log_probabilities(images):
    compute_logits = ADJUSTED_HEADS["adapter last"]
    model = ConfigurableNet(lambda net, x: compute_logits(net, x).softmax(dim=1))
    assert_views_match(model, images, lambda net, x: compute_logits(net, x).log_softmax(dim=1))


@pytest.mark.parametrize(
    "compute_output",
    [
        lambda net, x: (net.aux(x), net.fc(x)),
        lambda net, x: (net.fc(x), net.aux(x) + 1),
        lambda net, x: (net.fc(x), net.projection(x))[::-1],
    ],
)
def test_several_returned_heads_require_the_head_parameter(compute_output, images):
    model = ConfigurableNet(compute_output)
    with pytest.raises(ValueError, match=r"2 heads.*head="):
        TorchEncoder(model, to_tensor).transform(images)
    assert_views_match(model, images, lambda net, x: net.fc(x), head="fc")


def test_embedding_output_of_a_cosine_head_model_is_not_used_as_logits(images):
    model = ConfigurableNet(lambda net, x: (z := net.projection(x), z @ net.prototypes.T))
    with pytest.raises(ValueError, match="head="):
        TorchEncoder(model, to_tensor).transform(images)


def test_pooler_output_is_not_used_as_logits(images):
    model = ConfigurableNet(lambda net, x: {"pooler_output": net.projection(x).tanh()})
    with pytest.raises(ValueError, match="output='embedding'"):
        TorchEncoder(model, to_tensor).transform(images)


@pytest.mark.parametrize(
    "make_layers",
    [
        lambda: (nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(392, 3)),
        lambda: (nn.Flatten(), nn.Linear(256, 3)),
        lambda: (nn.Flatten(0), nn.Unflatten(0, (-1, 256)), nn.Linear(256, 3)),
    ],
)
def test_one_channel_model_reads_grayscale_images(make_layers, images):
    model = nn.Sequential(*make_layers())
    gray_images = [image.convert("L") for image in images]
    expected = model(torch.stack([to_tensor(image) for image in gray_images])).detach()
    assert_close(TorchEncoder(model, to_tensor).transform(gray_images)["logits"], expected)


def test_one_channel_model_rejects_color_images():
    model = nn.Sequential(nn.Conv2d(1, 2, 16), nn.Flatten(), nn.Linear(2, 3))
    with pytest.raises(RuntimeError, match="Grayscale"):
        TorchEncoder(model, to_tensor).transform([Image.new("RGB", (16, 16), "red")])


@pytest.mark.parametrize(
    "preprocess",
    [
        transforms.Compose([transforms.Compose([transforms.RandomHorizontalFlip()]), to_tensor]),
        v2.Compose([nn.Sequential(v2.RandomHorizontalFlip()), to_tensor]),
        transforms.RandomHorizontalFlip(),
    ],
)
def test_error_names_a_nested_random_transform(preprocess, images):
    with pytest.raises(ValueError, match=r"\['RandomHorizontalFlip'\]"):
        TorchEncoder(Net(), preprocess).transform(images)
