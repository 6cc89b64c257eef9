"""The changes that do and do not alter a model's key or variant."""

import importlib
import json
import sys
import types
from collections import namedtuple

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import rashomon_rep
from rashomon_rep.encoders import MultiViewEncoder, TorchEncoder, get_encoder
from rashomon_rep.encoders._cache.key import compute_model_key
from rashomon_rep.encoders.image_transforms import Resize, _SplitTransform
from rashomon_rep.encoders.model import Model, call_module
from rashomon_rep.encoders.precision import get_reduced_formats
from rashomon_rep.encoders.preprocessing import ImageFunction
from rashomon_rep.encoders.providers import convolutions
from tests.encoders.cache_samples import IMAGES, make_image_encoder, to_pixels
from tests.encoders.samples import (
    TEXTS,
    Net,
    assert_cache_matches_uncached,
    assert_close,
    to_tensor,
)

HEADER = "from tests.encoders.cache_samples import to_pixels\n"
# Each reads SCALE from the module user_settings through a different access path.
SOURCES = {
    "local import": """
def preprocess(image):
    from user_settings import SCALE
    return SCALE * to_pixels(image)
""",
    "lazy import": """
lazy from user_settings import SCALE
def preprocess(image):
    return SCALE * to_pixels(image)
""",
    "getattr": """
import user_settings
preprocess = lambda image: getattr(user_settings, "SCALE") * to_pixels(image)
""",
    "module attribute": """
import user_settings
class Preprocess:
    settings = user_settings
    def __call__(self, image):
        return self.settings.SCALE * to_pixels(image)
preprocess = Preprocess()
""",
    "file": """
from pathlib import Path
def preprocess(image):
    text = Path(__file__).with_name("user_settings.py").read_text()
    return float(text.partition("=")[2]) * to_pixels(image)
""",
}


@pytest.fixture
def import_preprocess(tmp_path, monkeypatch):
    """Write the user's two modules, and import them as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in ("user_settings", "user_transform"):
            sys.modules.pop(name, None)

    def write_and_import(source, scale=1):
        unload_modules()
        (tmp_path / "user_settings.py").write_text(f"SCALE = {scale}")
        (tmp_path / "user_transform.py").write_text(HEADER + source)
        importlib.invalidate_caches()
        return importlib.import_module("user_transform").preprocess

    yield write_and_import
    unload_modules()


@pytest.mark.parametrize("access_path", SOURCES)
def test_rows_of_two_settings_never_mix(
    access_path, import_preprocess, cache_directory, embedded_rows
):
    # The second job has no hits, so only the probes can distinguish the settings.
    for scale, rows, new_row_count in [(1, IMAGES[:5], 5), (3, IMAGES[5:9], 4), (3, IMAGES[:9], 5)]:
        encoder = make_image_encoder(import_preprocess(SOURCES[access_path], scale))
        assert_cache_matches_uncached(encoder, rows, cache_directory)
        assert len(embedded_rows) == new_row_count + len(rows)
        embedded_rows.clear()
    make_image_encoder(
        import_preprocess(SOURCES[access_path], 1), cache_dir=cache_directory
    ).transform(IMAGES[:5])
    assert not embedded_rows


def test_comments_and_layout_are_not_in_the_key(import_preprocess, cache_directory, embedded_rows):
    for source in (
        "def preprocess(image):\n    return 2 * to_pixels(image)",
        "\n\ndef preprocess(image):\n    # Doubled.\n    return 2 * to_pixels(\n image,\n)",
    ):
        make_image_encoder(import_preprocess(source), cache_dir=cache_directory).transform(
            IMAGES[:3]
        )
    assert sorted(embedded_rows) == [0, 1, 2]


def test_change_detected_only_by_hit_verification_creates_a_variant(cache_directory, embedded_rows):
    # A module is in the key only by name, and no probe is black.
    settings = types.ModuleType("settings")
    images = np.concatenate([np.zeros_like(IMAGES[:1]), IMAGES[:5]])

    def preprocess(image):
        pixels = to_pixels(image)
        return pixels if pixels.any() else pixels + settings.fill_value

    settings.fill_value = 0
    assert_cache_matches_uncached(make_image_encoder(preprocess), images[:3], cache_directory)
    settings.fill_value = 1
    assert_cache_matches_uncached(make_image_encoder(preprocess), images, cache_directory)
    (key_directory,) = (cache_directory / "v3").iterdir()
    assert sorted(path.name for path in key_directory.iterdir()) == ["0", "1"]
    # The first variant did not keep the three rows that the changed code computed.
    settings.fill_value = 0
    (key_directory / "1" / "rows.sqlite").unlink()
    (key_directory / "1").rename(cache_directory / "removed")
    embedded_rows.clear()
    make_image_encoder(preprocess, cache_dir=cache_directory).transform(images)
    assert sorted(embedded_rows) == [3, 4, 5]


def test_probes_detect_changed_truncation_without_hits(cache_directory, embedded_rows):
    settings = types.ModuleType("settings")
    model = nn.Sequential(nn.EmbeddingBag(256, 6), nn.Linear(6, 3))

    def to_codes(text):
        return torch.tensor(list(text.encode()[: settings.max_length]))

    for settings.max_length, text in [(100, "first"), (200, "second")]:
        TorchEncoder(model, to_codes, modality="text", cache_dir=cache_directory).transform([text])
    assert len(list(cache_directory.glob("v3/*/*/rows.sqlite"))) == 2


def test_batch_dependent_rounding_does_not_invalidate_rows(cache_directory, embedded_rows):
    class RoundedByBatch(nn.Module):
        def forward(self, pixels):
            return pixels.flatten(1) * (1 + 1e-3 * (len(pixels) > 1))

    encoder = TorchEncoder(
        RoundedByBatch(), to_pixels, output="embedding", cache_dir=cache_directory
    )
    for _ in range(2):
        encoder.transform(IMAGES[:8])
    assert len(embedded_rows) == 8


def test_key_is_independent_of_library_versions(
    bert_directory, timm_directory, images, cache_directory, embedded_rows, monkeypatch
):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.BertForSequenceClassification.from_pretrained(bert_directory)
            self.config = self.inner.config

        def forward(self, **inputs):
            return self.inner(**inputs)

    def run_jobs():
        tokenizer = transformers.AutoTokenizer.from_pretrained(bert_directory)
        members = {"own": TorchEncoder(Wrapper(), tokenizer), "hub": f"hf:{bert_directory}"}
        MultiViewEncoder(members, cache_dir=cache_directory).transform(TEXTS)
        get_encoder(f"timm:{timm_directory}", cache_dir=cache_directory).transform(images[:2])

    run_jobs()
    embedded_rows.clear()
    for module in (rashomon_rep, torch, transformers, transformers.configuration_utils):
        monkeypatch.setattr(module, "__version__", type(module.__version__)("99.0.0"))
    assert (
        json.loads(transformers.BertConfig().to_json_string())["transformers_version"] == "99.0.0"
    )
    fuse = convolutions.fuse_conv_bn_eval

    def fuse_with_other_rounding(*layers):
        fused = fuse(*layers)
        fused.weight.data *= 1 + 2**-23
        return fused

    monkeypatch.setattr(convolutions, "fuse_conv_bn_eval", fuse_with_other_rounding)
    run_jobs()
    assert not embedded_rows


def test_key_is_independent_of_internal_class_and_attribute_names():
    class RenamedPreprocessing(ImageFunction):
        def __init__(self, function, resize):
            self.renamed_function = function
            self.new_option = None
            self.renamed_resize = resize

    def compute_key(preprocessing, forward):
        return compute_model_key(Model(Net(), preprocessing, forward))

    expected = compute_key(_SplitTransform(to_tensor, Resize(16, "bilinear")), call_module)
    renamed_resize = namedtuple("RenamedResize", ["length", "filter"])(16, "bilinear")
    assert compute_key(RenamedPreprocessing(to_tensor, renamed_resize), lambda: None) == expected
    assert compute_key(_SplitTransform(to_tensor, Resize(8, "bilinear")), call_module) != expected


def test_cache_version_of_an_encoder_or_its_member_is_in_the_key(cache_directory, embedded_rows):
    for outer, inner, is_new in [(None, None, 1), (1, None, 1), (None, "b", 1), (None, 1, 0)]:
        members = {"own": make_image_encoder(cache_version=inner)}
        embedded_rows.clear()
        MultiViewEncoder(members, cache_dir=cache_directory, cache_version=outer).transform(
            IMAGES[:1]
        )
        assert len(embedded_rows) == is_new
    with pytest.raises(TypeError, match="cache_version must be"):
        make_image_encoder(cache_version=object()).transform(IMAGES)


def test_text_pair_key_differs_from_concatenated_text(bert_directory, cache_directory):
    pairs = [{"text": "a cat", "text_pair": "sat"}, {"text": "a", "text_pair": " catsat"}]
    for X in (["a catsat", "a cat"], pairs):
        cached = get_encoder(f"hf:{bert_directory}", cache_dir=cache_directory).transform(X)
        assert_close(cached, get_encoder(f"hf:{bert_directory}").transform(X))


def test_tf32_convolution_format_applies_only_to_convolutional_models():
    def get_formats(module):
        model = Model(module, ImageFunction(to_tensor), call_module)
        model.device = torch.device("cuda")
        return get_reduced_formats(model, "float32")

    assert get_formats(Net()) == {("conv", "tf32")}
    assert get_formats(nn.Linear(2, 2)) == set()
    assert get_formats(nn.Linear(2, 2).half()) == {("weights", "float16")}


def test_convolution_precision_setting_is_in_the_key(images, cache_directory):
    convolution = torch.backends.mkldnn.conv
    original_setting = convolution.fp32_precision
    try:
        for convolution.fp32_precision in ("ieee", "tf32"):
            TorchEncoder(Net(), to_tensor, device="cpu", cache_dir=cache_directory).transform(
                images[:1]
            )
    finally:
        convolution.fp32_precision = original_setting
    assert len(list((cache_directory / "v3").iterdir())) == 2
