import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
import transformers
from sklearn.base import clone
from torch import nn
from torchvision import models, transforms

from rashomon_rep.encoders import TorchEncoder
from tests.encoders.conftest import TINY_CONFIG
from tests.encoders.samples import TEXTS, Net, assert_close, record_batch_sizes, to_tensor

to_64_pixels = transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor()])


def get_modes(model):
    return [module.training for module in model.modules()]


def assert_head_gives_logits(views, head, logits):
    """The features are correct if the last layer turns them into the model's logits."""
    assert views.names == ("features", "logits")
    assert_close(views["logits"], logits.detach())
    weight, bias = head.weight.flatten(1), getattr(head, "bias", None)
    recomputed = nn.functional.linear(torch.tensor(views["features"]), weight, bias)
    assert_close(recomputed.detach(), logits.detach())


@pytest.mark.parametrize(
    ("build_model", "last_layer", "heads"),
    [
        (models.resnet18, "fc", ["fc"]),
        (models.mobilenet_v3_small, "classifier.3", ["classifier.3"]),
        (lambda: timm.create_model("test_vit", img_size=64), "head", ["head"]),
        (lambda: timm.create_model("test_convnext"), "head.fc", ["head", "head.fc"]),
        (lambda: timm.create_model("resnetv2_18"), "head.fc", ["head", "head.fc"]),
    ],
)
def test_image_classifier_features_reproduce_the_logits(build_model, last_layer, heads, images):
    model, images = build_model().eval(), images[:3]
    logits = model(torch.stack([to_64_pixels(image) for image in images]))
    for head in [None, *heads]:
        views = TorchEncoder(model, to_64_pixels, head=head).transform(images)
        assert_head_gives_logits(views, model.get_submodule(last_layer), logits)


def test_transformers_image_features_reproduce_the_logits(vit_directory, images):
    model = transformers.AutoModelForImageClassification.from_pretrained(vit_directory)
    processor = transformers.AutoImageProcessor.from_pretrained(vit_directory)
    logits = model(**processor(images, return_tensors="pt")).logits
    for preprocess in (
        processor,
        lambda image: processor(image),
        lambda image: processor(image, return_tensors="pt")["pixel_values"],
    ):
        views = TorchEncoder(model, preprocess).transform(images)
        assert_head_gives_logits(views, model.classifier, logits)


@pytest.mark.parametrize(
    ("model_type", "last_layer", "head", "pad_id"),
    [
        ("bert", "classifier", None, 0),
        ("roberta", "classifier.out_proj", "classifier", 0),
        ("gpt2", "score", "score", 0),
        ("gpt2", "score", None, None),
    ],
)
def test_transformers_text_features_reproduce_the_logits(
    bert_directory, model_type, last_layer, head, pad_id
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_directory, padding_side="left")
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=32, pad_token_id=pad_id, **TINY_CONFIG
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    logits = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    for preprocess in (tokenizer, lambda text: tokenizer(text, return_tensors="pt")):
        views = TorchEncoder(model, preprocess, head=head, modality="text").transform(TEXTS)
        assert_head_gives_logits(views, model.get_submodule(last_layer), logits)


def test_text_function_outputs_are_not_padded():
    def to_byte_tokens(text):
        return torch.tensor([0, *text.encode()])

    model = nn.Sequential(nn.EmbeddingBag(256, 8), nn.Linear(8, 2))
    texts = [*TEXTS, "dog"]
    logits = torch.cat([model(to_byte_tokens(text)[None]) for text in texts])
    views = TorchEncoder(model, to_byte_tokens, modality="text").transform(texts)
    assert_head_gives_logits(views, model[1], logits)


def test_transform_runs_one_pass_and_restores_the_model_state(images):
    model = Net()
    model.fc.eval()
    before = copy.deepcopy(model)
    sizes = record_batch_sizes(model.body[0])
    TorchEncoder(model, to_tensor, head="fc").transform(images)
    with pytest.raises(RuntimeError):
        TorchEncoder(model, to_64_pixels).transform(images[:1])
    # The determinism check adds two passes, or one if that raises.
    assert sum(sizes) == (len(images) + 2) + (1 + 1)
    assert get_modes(model) == get_modes(before)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not any(module._forward_hooks for module in model.modules())
    assert not model.fc._forward_pre_hooks
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_threads_may_share_a_model(images):
    encoder = TorchEncoder(Net(), to_tensor)
    expected = encoder.transform(images)["features"]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: clone(encoder).transform(images), range(8)))
    for views in results:
        assert_close(views["features"], expected)
    assert clone(encoder).model is encoder.model
    assert encoder.model.training


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: model.double(),
        lambda model: nn.Sequential(model, nn.Softmax(dim=1)),
    ],
)
def test_wrapped_models_give_the_same_views(wrap, images):
    expected = TorchEncoder(Net(), to_tensor).transform(images)
    for name, values in TorchEncoder(wrap(Net()), to_tensor).transform(images).items():
        assert_close(values, expected[name])


def test_binary_margin_is_one_column(images):
    model = nn.Sequential(Net().body, nn.Linear(12, 1), nn.Flatten(0))
    assert TorchEncoder(model, to_tensor).transform(images).shape_of("logits") == (len(images), 1)


def test_in_place_head_does_not_modify_the_features(images):
    model = nn.Sequential(Net().body, nn.Sequential(nn.ReLU(inplace=True), nn.Linear(12, 2)))
    expected = TorchEncoder(model[0], to_tensor, output="embedding").transform(images)["features"]
    assert (expected < 0).any()
    views = TorchEncoder(model, to_tensor, head="1", output="features").transform(images)
    assert views.names == ("features",)
    np.testing.assert_array_equal(views["features"], expected)


@pytest.mark.parametrize(
    ("model", "preprocess", "options", "message"),
    [
        (Net(), to_tensor, {"head": "classifier"}, r"last linear layers are \['body.4', 'fc'\]"),
        (Net().state_dict(), to_tensor, {}, "must be a torch.nn.Module"),
        (Net(), None, {}, "preprocess must turn"),
        (Net(), transforms.Resize(16), {}, "ToTensor"),
        (Net(), transforms.Compose([transforms.RandomCrop(16)]), {}, "random steps"),
        (nn.Flatten(), to_tensor, {}, "output='embedding'"),
        (nn.Identity(), to_tensor, {"output": "embedding"}, "Pool them"),
    ],
)
def test_invalid_parameter_error_names_the_remedy(model, preprocess, options, message, images):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchEncoder(model, preprocess, **options).transform(images)
