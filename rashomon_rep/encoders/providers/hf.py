"""``hf:owner/repository`` and ``hf:directory``: any vision or text model of transformers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from rashomon_rep._utils import import_optional
from rashomon_rep.encoders.catalog import EncoderSpec
from rashomon_rep.encoders.image_transforms import from_image_processor
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.preprocessing import Tokenization
from rashomon_rep.encoders.types import Tokenizer


def load_model(spec: EncoderSpec) -> Model:
    transformers = import_optional("transformers", "text" if spec.modality == "text" else "vision")
    options = {"revision": spec.revision, "trust_remote_code": spec.trust_remote_code}
    with suppress_logging(transformers):
        loader_options = {"dtype": "float32", "output_loading_info": True, **options}
        network, loading_info = transformers.AutoModel.from_pretrained(spec.model, **loader_options)
        # AutoModel has one class for each model type, but T5EncoderModel and DPRContextEncoder
        # save other weights.
        architecture = (network.config.architectures or [""])[0]
        is_encoder = architecture.endswith(("Encoder", "EncoderModel"))
        if loading_info["missing_keys"] and is_encoder and hasattr(transformers, architecture):
            del network
            model_class = getattr(transformers, architecture)
            network, loading_info = model_class.from_pretrained(spec.model, **loader_options)
        check_missing_weights(spec, loading_info["missing_keys"])
        has_towers = hasattr(network, "get_image_features")
        if has_towers or network.main_input_name == "pixel_values":
            import_optional("torchvision", "vision")
            processor = transformers.AutoImageProcessor.from_pretrained(spec.model, **options)
            if loading_info["missing_keys"]:
                network.pooler = None
            preprocessing = from_image_processor(processor)
            return Model(network, preprocessing, _run_image_tower if has_towers else _pool_patches)
        if (name := network.main_input_name) != "input_ids":
            raise ValueError(f"{spec.source!r} must take pixel_values or input_ids, got {name}.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(spec.model, **options)
    check_vocabulary(spec, tokenizer)
    # The mean of the tokens needs no pooler, and a random one would change the cache's key.
    if hasattr(network, "pooler"):
        network.pooler = None
    encoder = network.get_encoder() if network.config.is_encoder_decoder else network
    return Model(encoder, Tokenization(tokenizer, encoder, spec.prompt), _pool_tokens)


def check_missing_weights(spec: EncoderSpec, missing_weights: Iterable[str]) -> None:
    """Raise for randomly initialized weights, except those of the pooler, which callers remove."""
    if missing := sorted(name for name in missing_weights if not name.startswith("pooler.")):
        raise ValueError(
            f"The files of {spec.source!r} lack {len(missing)} of its weights, such as "
            f"{missing[0]!r}, which would be random. Save or download the whole model again."
        )


def check_vocabulary(spec: EncoderSpec, tokenizer: Tokenizer) -> None:
    """Without its files, transformers builds a tokenizer that maps every word to <unk>."""
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(
            f"{spec.source!r} has no tokenizer files. Add them with tokenizer.save_pretrained."
        )


@contextmanager
def suppress_logging(transformers: ModuleType) -> Iterator[None]:
    """Disable the progress bar and warnings. ``check_missing_weights`` reports missing weights."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _run_image_tower(network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    return network.get_image_features(**inputs).pooler_output


def _pool_patches(network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the pooled output, or the class token of a model that has no pooler."""
    output = network(**inputs)
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    tokens = output.last_hidden_state
    has_class_token = hasattr(getattr(network, "embeddings", None), "cls_token")
    # MAE masks patches at random, even in eval mode.
    if not has_class_token or getattr(network.config, "mask_ratio", False):
        raise ValueError(
            f"{type(network).__name__} has no deterministic pooled output. Pool its output in a "
            "wrapper module, and pass TorchEncoder(module, processor, output='embedding')."
        )
    return tokens[:, 0]


def _pool_tokens(network: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the mean of the last layer, or the pooled output of a model that has no other."""
    output = network(**inputs)
    if "last_hidden_state" not in output:
        return output.pooler_output
    return output.last_hidden_state.float().mean(dim=1)
