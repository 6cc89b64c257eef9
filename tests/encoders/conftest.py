"""Directories of tiny models with random weights, in each provider's format."""

import pytest
import timm
import torch
import transformers

from rashomon_rep.encoders import tasks
from tests.encoders.samples import WORDS, make_photos, save_images

TINY_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.3,
}


@pytest.fixture(autouse=True)
def seeded_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="session")
def images():
    return make_photos(11)


@pytest.fixture
def paths(images, tmp_path):
    return save_images(images, tmp_path)


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def embedded_rows(monkeypatch):
    """The rows that jobs have run through a model. Probes and verification do not count."""
    rows = []

    class RecordingRunner(tasks.BatchRunner):
        def run_batch(self, batch):
            rows.extend(batch.rows)
            return super().run_batch(batch)

    monkeypatch.setattr(tasks, "BatchRunner", RecordingRunner)
    return rows


@pytest.fixture(scope="session")
def timm_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("timm")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False)
    # One pass in train mode gives the batch norms non-trivial statistics.
    model(3 * torch.randn(4, 3, 32, 32) + 1)
    timm.models.save_for_hf(model, directory, safe_serialization=True)
    return directory


@pytest.fixture(scope="session")
def vit_directory(tmp_path_factory):
    """A classifier, so the checkpoint has no pooler."""
    directory = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=3, **TINY_CONFIG)
    transformers.ViTForImageClassification(config).save_pretrained(directory)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def bert_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    config = transformers.BertConfig(
        vocab_size=len(tokens), max_position_embeddings=48, num_labels=3, **TINY_CONFIG
    )
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    return directory
