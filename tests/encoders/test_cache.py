import os
import shutil
import subprocess
import sys
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn.preprocessing import MinMaxScaler
from torchvision import transforms

from rashomon_rep.encoders import TorchEncoder, UnreadableInputError, get_encoder
from rashomon_rep.encoders._cache import variants
from tests.encoders.samples import (
    TEXTS,
    Net,
    assert_cache_matches_uncached,
    assert_close,
    assert_same_views,
    make_photos,
    read_files,
    record_batch_sizes,
    save_images,
    to_tensor,
)


def test_cache_embeds_only_new_inputs(paths, cache_directory, embedded_rows):
    first = TorchEncoder(Net(), to_tensor, cache_dir=cache_directory).transform(paths[:8])
    embedded_rows.clear()
    moved = shutil.copy(paths[3], paths[3].with_name("moved.png"))
    second = TorchEncoder(Net(), to_tensor, cache_dir=cache_directory).transform(
        [moved, paths[9], *paths[:2]]
    )
    assert embedded_rows == [1]
    for name, values in second.items():
        assert isinstance(values, np.memmap)
        assert not values.flags.writeable
        np.testing.assert_array_equal(values[[0, 2, 3]], first[name][[3, 0, 1]])


@pytest.mark.parametrize(
    ("provider", "directory"),
    [("timm", "timm"), ("hf", "vit"), ("hf", "bert"), ("sentence-transformers", "bert")],
)
def test_second_job_hits_the_cache_for_each_provider(
    provider, directory, request, images, cache_directory, embedded_rows
):
    name = f"{provider}:{request.getfixturevalue(f'{directory}_directory')}"
    X = [*TEXTS, TEXTS[0]] if directory == "bert" else images
    encoder = get_encoder(name)
    expected = encoder.transform(X)
    assert_close(encoder.set_params(cache_dir=cache_directory).transform(X), expected)
    embedded_rows.clear()
    assert_close(get_encoder(name, cache_dir=cache_directory).transform(X[::-1]), expected[::-1])
    assert not embedded_rows


def test_modified_file_with_equal_size_and_mtime_misses_the_cache(
    images, tmp_path, cache_directory
):
    path, encoder = tmp_path / "image.bmp", TorchEncoder(Net(), to_tensor)
    for image in images[:2]:
        image.save(path)
        os.utime(path, (0, 0))
        assert_cache_matches_uncached(encoder, [path], cache_directory)


def test_equal_bytes_with_different_shapes_have_different_keys(images, cache_directory):
    pixels = np.asarray(images[0])
    for array in (pixels, pixels.reshape(72, 56, 3)):
        assert_cache_matches_uncached(TorchEncoder(Net(), to_tensor), [array], cache_directory)


class DoubledNet(Net):
    def forward(self, images):
        return 2 * super().forward(images)


def make_scaled_preprocess(factor):
    return lambda image: factor * to_tensor(image)


CHANGES = {
    "weight": lambda encoder: encoder.model.body[0].weight.data.mul_(2),
    "buffer": lambda encoder: encoder.model.body[1].running_mean.add_(1),
    "layer's setting": lambda encoder: setattr(encoder.model.body[1], "eps", 1.0),
    "attribute": lambda encoder: setattr(encoder.model, "scale", 2),
    "layer": lambda encoder: encoder.model.body.__setitem__(5, torch.nn.ReLU()),
    "class": lambda encoder: encoder.set_params(model=DoubledNet()),
    "hook": lambda encoder: encoder.model.body.register_forward_hook(
        lambda _, inputs, output: -output
    ),
    "head": lambda encoder: encoder.set_params(head="body.4"),
    "output": lambda encoder: encoder.set_params(output="embedding"),
    "closure": lambda encoder: encoder.set_params(preprocess=make_scaled_preprocess(2)),
    "code": lambda encoder: encoder.set_params(preprocess=lambda image: 1 - to_tensor(image)),
    "precision": lambda encoder: encoder.set_params(precision="bfloat16"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_stale_row_after_a_change(change, images, cache_directory):
    encoder = TorchEncoder(Net(), make_scaled_preprocess(1))
    assert_cache_matches_uncached(encoder, images[:2], cache_directory)
    CHANGES[change](encoder)
    assert_cache_matches_uncached(encoder, images[:2], cache_directory)


def test_no_stale_row_after_a_transform_or_a_global_changes(images, cache_directory, monkeypatch):
    for kind in ("bilinear", "nearest"):
        resize = transforms.Resize((16, 16), transforms.InterpolationMode(kind))
        transform = transforms.Compose([resize, transforms.ToTensor()])
        assert_cache_matches_uncached(TorchEncoder(Net(), transform), images[:2], cache_directory)
        monkeypatch.setitem(globals(), "to_tensor", transform)
        assert_cache_matches_uncached(
            TorchEncoder(Net(), make_scaled_preprocess(1)), images[:2], cache_directory
        )


class RescaledNet(Net):
    def forward(self, images):
        return self.rescale(super().forward(images))

    def rescale(self, logits):
        return self.gains[-1] * torch.as_tensor(self.scaler.transform(logits.numpy()))


def test_no_stale_row_after_a_third_party_attribute_changes(images, cache_directory):
    model = RescaledNet()
    for maximum, gain in ((1, 1), (2, 1), (2, 3)):
        model.scaler, model.gains = MinMaxScaler().fit([[0] * 3, [maximum] * 3]), deque([gain])
        assert_cache_matches_uncached(
            TorchEncoder(model, to_tensor, device="cpu"), images[:2], cache_directory
        )


def test_key_includes_hook_inputs_and_excludes_write_only_containers(
    images, cache_directory, embedded_rows
):
    model, settings, log = Net(), {"gain": 1}, {}
    record_batch_sizes(model)

    def scale_output(module, inputs, output):
        log["output"] = output
        return settings["gain"] * output

    model.body.register_forward_hook(scale_output)
    encoder = TorchEncoder(model, to_tensor, cache_dir=cache_directory)
    encoder.transform(images)
    encoder.transform(images)
    assert len(embedded_rows) == len(images)
    settings["gain"] = 2
    assert_cache_matches_uncached(encoder, images, cache_directory)


def test_no_stale_row_after_a_tokenizer_changes(bert_directory, cache_directory, embedded_rows):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert_directory)
    encoder = TorchEncoder(model, tokenizer, cache_dir=cache_directory)
    encoder.transform(TEXTS)
    encoder.transform(TEXTS)
    assert len(embedded_rows) == len(TEXTS)
    tokenizer.model_max_length = 4
    assert_cache_matches_uncached(encoder, TEXTS, cache_directory)


@pytest.mark.parametrize("provider", ["hf", "sentence-transformers"])
def test_no_stale_row_after_prompt_or_weights_change(
    provider, bert_directory, tmp_path, cache_directory
):
    directory = shutil.copytree(bert_directory, tmp_path / "model")

    def assert_cache_is_valid(**options):
        actual = get_encoder(
            f"{provider}:{directory}", cache_dir=cache_directory, **options
        ).transform(TEXTS)
        assert_close(actual, get_encoder(f"{provider}:{directory}", **options).transform(TEXTS))

    assert_cache_is_valid()
    assert_cache_is_valid(prompt="query: ")
    transformers.BertModel(transformers.AutoConfig.from_pretrained(directory)).save_pretrained(
        directory
    )
    assert_cache_is_valid()


def test_cache_keeps_completed_rows_after_read_error(paths, cache_directory, embedded_rows):
    original = paths[9].read_bytes()
    paths[9].write_bytes(original[:100])
    encoder = TorchEncoder(Net(), to_tensor, cache_dir=cache_directory)
    with pytest.raises(UnreadableInputError, match=r"9\.png"):
        encoder.transform(paths)
    paths[9].write_bytes(original)
    embedded_rows.clear()
    encoder.transform(paths)
    assert embedded_rows == [9, 10]


def test_newer_cache_format_is_neither_read_nor_modified(
    paths, cache_directory, embedded_rows, monkeypatch
):
    encoder = TorchEncoder(Net(), to_tensor, cache_dir=cache_directory)
    with monkeypatch.context() as patch:
        patch.setattr(variants, "FORMAT_VERSION", variants.FORMAT_VERSION + 1)
        encoder.transform(paths)
    (directory,) = cache_directory.iterdir()
    files = read_files(directory)
    embedded_rows.clear()
    encoder.transform(paths)
    assert sorted(embedded_rows) == list(range(len(paths)))
    assert read_files(directory) == files
    # Its files are also ignored when they are moved into the current format's directory.
    shutil.rmtree(cache_directory / f"v{variants.FORMAT_VERSION}")
    directory.rename(cache_directory / f"v{variants.FORMAT_VERSION}")
    embedded_rows.clear()
    encoder.transform(paths)
    assert sorted(embedded_rows) == list(range(len(paths)))


def corrupt_bytes(content, rng):
    """Flip bits, zero a range, copy one range over another, or truncate the content."""
    data = np.frombuffer(content, np.uint8).copy()
    # Most of a small database is empty, so choose among the non-zero bytes.
    start, source = rng.choice(np.flatnonzero(data), 2)
    length = min(rng.geometric(0.01), len(data) - max(start, source))
    match rng.integers(4):
        case 0:
            data[rng.choice(np.flatnonzero(data), rng.geometric(0.3))] ^= 1 << int(rng.integers(8))
        case 1:
            data[start : start + length] = 0
        case 2:
            data[start : start + length] = data[source : source + length].copy()
        case 3:
            data = data[: rng.choice([0, start, start // 4096 * 4096])]
    return data.tobytes()


@pytest.mark.parametrize("suffix", [".sqlite", ".npy"])
def test_corrupted_cache_raises_or_returns_correct_rows(suffix, rng, tmp_path, embedded_rows):
    texts = [f"{number:04}" for number in range(150)]
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(256, 12), torch.nn.Linear(12, 3))
    encoder = TorchEncoder(model, to_digit_tokens, modality="text", cache_dir=tmp_path / "original")
    expected, outcomes = encoder.transform(texts), Counter()
    files = [path for path in read_files(tmp_path / "original") if path.suffix == suffix]
    for trial in range(40):
        copy = shutil.copytree(tmp_path / "original", tmp_path / str(trial))
        file = copy / rng.choice(files).relative_to(tmp_path / "original")
        file.write_bytes(corrupt_bytes(file.read_bytes(), rng))
        embedded_rows.clear()
        try:
            actual = encoder.set_params(cache_dir=copy).transform(texts)
        except OSError as error:
            outcomes["error" if f"{file}: " in str(error) and "Delete" in str(error) else "?"] += 1
            file.unlink()
            actual = encoder.transform(texts)
        else:
            outcomes["recomputed" if embedded_rows else "read"] += 1
        assert_same_views(actual, expected)
    if suffix == ".npy":
        assert outcomes.keys() == {"read"}
    else:
        assert {"error", "recomputed"} <= outcomes.keys() <= {"error", "recomputed", "read"}


def to_digit_tokens(text):
    return torch.tensor([10 * index + int(digit) for index, digit in enumerate(text)])


# Waits on stdin until both processes have started. The second is killed during a transaction.
WRITER = """
import os, sys
from rashomon_rep.encoders import TorchEncoder, list_images
from rashomon_rep.encoders._cache import store
from tests.encoders.samples import Net, to_tensor

directory, cache, row_count, kill_at = sys.argv[1:3] + list(map(int, sys.argv[3:]))
store._COMMIT_INTERVAL_SECONDS = 0
write_rows = store.DiskStore.write_rows

def write_rows_or_exit(self, rows, outputs):
    if kill_at in rows:
        with self._lock:
            self._database.execute("UPDATE rows SET record = zeroblob(length(record))")
            os.kill(os.getpid(), 9)
    write_rows(self, rows, outputs)

store.DiskStore.write_rows = write_rows_or_exit
print(flush=True)
input()
TorchEncoder(Net(), to_tensor, batch_size=1, cache_dir=cache).transform(
    list_images(directory)[0][:row_count]
)
"""


def test_cache_survives_concurrent_writers_and_sigkill(tmp_path, cache_directory, embedded_rows):
    (tmp_path / "images").mkdir()
    paths = sorted(save_images(make_photos(60), tmp_path / "images"))
    writers = [
        subprocess.Popen(
            [
                sys.executable,
                "-c",
                WRITER,
                tmp_path / "images",
                cache_directory,
                row_count,
                kill_at,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
        )
        for row_count, kill_at in (("40", "-1"), ("60", "50"))
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    for writer in writers:
        writer.communicate()
    assert [writer.returncode == 0 for writer in writers] == [True, False]
    encoder = TorchEncoder(Net(), to_tensor, cache_dir=cache_directory)
    encoder.transform(paths)
    assert embedded_rows == list(range(50, 60))
    assert_cache_matches_uncached(encoder, paths, cache_directory)
