"""Time MultiViewEncoder against a baseline loop for each model.

    python examples/benchmarks/encode.py [small] [large] [texts]

The baseline is a DataLoader with the provider's own preprocessing, in float32. It runs with and
without worker processes, and for texts also as SentenceTransformer.encode. Each model's fastest
variant counts. Loading the models is not timed. Needs the vision and text extras.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import timm
import torch
import transformers
from common import measure_min_seconds
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

from rashomon_rep.encoders import MultiViewEncoder, TorchEncoder, get_encoder

IMAGE_MODELS = ("dinov2-small", "resnet18", "resnet50")
TEXT_MODELS = ("minilm", "e5-small", "mpnet")
PHOTO_SIZES = frozendict(small=(500, 375), large=(4000, 3000))
DEFAULT_COUNTS = frozendict(small=24, large=12, texts=96)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

type Loops = dict[str, Callable[[], np.ndarray]]
type Preprocess = Callable[[Image.Image], torch.Tensor]


def write_photos(directory: Path, sample_count: int, size: tuple[int, int]) -> list[Path]:
    """Write JPEG mosaics of two real photographs, which keeps realistic per-pixel detail."""
    rng = np.random.default_rng(0)
    tile = np.hstack(load_sample_images().images)
    mosaic = np.tile(tile, (size[1] // tile.shape[0] + 2, size[0] // tile.shape[1] + 2, 1))
    paths = [directory / f"{row}.jpg" for row in range(sample_count)]
    for path in paths:
        top, left = rng.integers(tile.shape[:2])
        Image.fromarray(mosaic[top : top + size[1], left : left + size[0]]).save(path, quality=90)
    return paths


def sample_sentences(sample_count: int) -> list[str]:
    """Return sentences of Python's reference manual, which have realistic lengths."""
    all_sentences = {
        text for topic in topics.values() for text in " ".join(topic.split()).split(". ")
    }
    # Those over 300 characters are tables and code, whose padding would bias the baseline.
    prose = sorted(text for text in all_sentences if len(text) <= 300)
    return np.random.default_rng(0).choice(prose, sample_count).tolist()


def load_batch(preprocess: Preprocess, paths: Sequence[Path]) -> torch.Tensor:
    return torch.stack([preprocess(Image.open(path).convert("RGB")) for path in paths])


def compute_pixel_values(
    processor: transformers.BaseImageProcessor, image: Image.Image
) -> torch.Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0]


@torch.inference_mode()
def run_loop[Batch](loader: Iterable[Batch], embed: Callable[[Batch], torch.Tensor]) -> np.ndarray:
    return torch.cat([embed(batch).cpu() for batch in loader]).numpy()


def make_image_loops(name: str, paths: list[Path]) -> Loops:
    spec = get_encoder(name).spec
    if spec.provider == "timm":
        model = timm.create_model(spec.model, pretrained=True, num_classes=0)
        preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    else:
        model = transformers.AutoModel.from_pretrained(spec.model)
        processor = transformers.AutoImageProcessor.from_pretrained(spec.model)
        preprocess = partial(compute_pixel_values, processor)
    model.eval().to(DEVICE)

    def embed(batch: torch.Tensor) -> torch.Tensor:
        output = model(batch.to(DEVICE))
        return getattr(output, "pooler_output", output)

    return make_loader_loops(embed, preprocess, paths)


def make_loader_loops(
    embed: Callable[[torch.Tensor], torch.Tensor], preprocess: Preprocess, paths: list[Path]
) -> Loops:
    loader = partial(DataLoader, paths, collate_fn=partial(load_batch, preprocess))
    thread_count = torch.get_num_threads()
    # Small enough that every worker has batches to prepare while the model runs.
    worker_batch_size = int(np.clip(len(paths) // (2 * thread_count), 1, 32))
    return {
        "no workers": partial(run_loop, loader(batch_size=32), embed),
        "workers": partial(
            run_loop, loader(batch_size=worker_batch_size, num_workers=thread_count), embed
        ),
    }


def make_text_loops(name: str, texts: list[str]) -> Loops:
    spec = get_encoder(name).spec
    model = SentenceTransformer(spec.model, device=DEVICE).eval()

    def embed(batch: list[str]) -> torch.Tensor:
        return model.encode(batch, prompt=spec.prompt, convert_to_tensor=True)

    return {
        "no workers": partial(run_loop, DataLoader(texts, batch_size=32), embed),
        "encode": partial(model.encode, texts, prompt=spec.prompt),
    }


def store_result(results: dict[str, np.ndarray], key: str, job: Callable[[], np.ndarray]) -> None:
    results[key] = job()


def compute_min_cosine(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first.astype(np.float64), second.astype(np.float64)
    norm_products = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float((np.vecdot(first, second) / norm_products).min())


def print_row(
    sample_count: int, title: str, baseline_seconds: float, our_seconds: float, note: str
) -> None:
    baseline_ms, our_ms = (
        1000 * seconds / sample_count for seconds in (baseline_seconds, our_seconds)
    )
    speedup = baseline_seconds / our_seconds
    print(f"{title:14}{baseline_ms:10.1f}{our_ms:10.2f}{speedup:9.2f}x  {note}", flush=True)


def compare_user_model(paths: list[Path], repeats: int) -> None:
    """Time TorchEncoder, which runs a model without the optimizations of catalog models."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(DEVICE)
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    jobs = make_loader_loops(lambda batch: model(batch.to(DEVICE)), preprocess, paths)
    jobs["ours"] = partial(TorchEncoder(model, preprocess).transform, paths)
    seconds = measure_min_seconds(jobs, repeats, pause_seconds=0.1)
    our_seconds = seconds.pop("ours")
    print_row(
        len(paths), "user resnet18", min(seconds.values()), our_seconds, "through TorchEncoder"
    )


def compare_models(
    names: Sequence[str],
    X: list[Path] | list[str],
    make_loops: Callable[..., Loops],
    cache_directory: Path,
    repeats: int,
) -> None:
    report = partial(print_row, len(X))
    print(f"{'ms per sample':14}{'baseline':>10}{'ours':>10}{'speedup':>10}")
    encoders = {name: get_encoder(name) for name in names}
    total_baseline_seconds = 0.0
    for name, encoder in encoders.items():
        jobs = make_loops(name, X) | {"ours": partial(encoder.transform, X)}
        results = {}
        encoder.transform(X[:1])
        timed_jobs = {key: partial(store_result, results, key, job) for key, job in jobs.items()}
        seconds = measure_min_seconds(timed_jobs, repeats, pause_seconds=0.1)
        cosine = compute_min_cosine(results["ours"], results["no workers"])
        our_seconds = seconds.pop("ours")
        fastest = min(seconds, key=seconds.__getitem__)
        total_baseline_seconds += seconds[fastest]
        report(name, seconds[fastest], our_seconds, f"cosine {cosine:.6f}, baseline: {fastest}")

    cached_encoder = MultiViewEncoder(encoders, cache_dir=cache_directory)
    fill_seconds = measure_min_seconds({"first": partial(cached_encoder.transform, X)}, 1)["first"]
    jobs = {"ours": MultiViewEncoder(encoders), "rerun": cached_encoder}
    seconds = measure_min_seconds(
        {key: partial(job.transform, X) for key, job in jobs.items()}, repeats
    )
    report("all three", total_baseline_seconds, seconds["ours"], "")
    report("filling cache", total_baseline_seconds, fill_seconds, "includes hashing the weights")
    speedup = seconds["ours"] / seconds["rerun"]
    report(
        "cached rerun",
        total_baseline_seconds,
        seconds["rerun"],
        f"{speedup:.0f}x faster than without the cache",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=DEFAULT_COUNTS, help="by default all")
    parser.add_argument("--count", type=int, help="samples in each case")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for case in arguments.cases or DEFAULT_COUNTS:
        sample_count = arguments.count or DEFAULT_COUNTS[case]
        print(f"\n{case}: {sample_count} samples, {DEVICE}, {torch.get_num_threads()} threads")
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            if case == "texts":
                compare_models(
                    TEXT_MODELS,
                    sample_sentences(sample_count),
                    make_text_loops,
                    directory,
                    arguments.repeats,
                )
            else:
                paths = write_photos(directory, sample_count, PHOTO_SIZES[case])
                compare_models(IMAGE_MODELS, paths, make_image_loops, directory, arguments.repeats)
                compare_user_model(paths, arguments.repeats)


if __name__ == "__main__":
    main()
