"""Wraps a user-supplied model for one job, and restores its state afterward."""

import inspect
import itertools
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rashomon_rep._utils import reset_after_fork, resolve_device
from rashomon_rep.encoders.inputs import is_instance_of
from rashomon_rep.encoders.model import Model, call_module, map_tensors
from rashomon_rep.encoders.preprocessing import (
    ImageFunction,
    Preprocessing,
    TextFunction,
    Tokenization,
)
from rashomon_rep.encoders.providers.classifier import is_linear, list_outputs, run_classifier
from rashomon_rep.encoders.providers.replica import replicate_module
from rashomon_rep.encoders.providers.sentence_transformers import wrap_sentence_transformer
from rashomon_rep.encoders.types import ModelInputs

_RANDOM_STEP_PATTERN = re.compile("Rand|ColorJitter|AugMix|AutoAugment|TrivialAugment")
_OPTIONAL_TOKENIZER_OUTPUTS = ("attention_mask", "token_type_ids")

# Concurrent jobs on one model would reset each other's eval mode, and run each other's hooks.
_user_model_lock = reset_after_fork(threading.RLock())


@contextmanager
def wrap_user_model(
    network: nn.Module,
    preprocess: object,
    head: str | None,
    modality: str | None,
    output: str,
    device: str,
) -> Iterator[Model]:
    network = _unwrap_module(network)
    if output == "embedding" and head is not None:
        raise ValueError(f"head must be None for output='embedding', got {head!r}.")
    with _user_model_lock, ExitStack() as cleanup:
        network = _copy_to_device(network, device)
        for module in network.modules():
            cleanup.callback(setattr, module, "training", module.training)
        network.eval()
        if is_instance_of(network, "sentence_transformers", "SentenceTransformer"):
            if output != "embedding":
                raise ValueError(
                    f"output must be 'embedding' for a SentenceTransformer, got {output!r}."
                )
            yield wrap_sentence_transformer(network, prompt=None, is_reentrant=False)
        else:
            wrapped = _wrap_preprocess(network, preprocess, modality)
            forward = partial(_run_network, head=_find_head(network, head), output=output)
            yield Model(network, wrapped, forward, (head, output), is_reentrant=False)


def _copy_to_device(network: nn.Module, device: str) -> nn.Module:
    """Return a copy of ``network`` on ``device``, or ``network`` itself if it need not move."""
    tensors = itertools.chain(network.parameters(), network.buffers())
    devices = {tensor.device for tensor in tensors}
    target = resolve_device(device)
    # A model that spans several devices is not moved, nor is a GPU model with device="auto".
    is_movable = len(devices) == 1 and (device != "auto" or devices == {torch.device("cpu")})
    return replicate_module(network, target) if is_movable and devices != {target} else network


def _unwrap_module(network: object) -> nn.Module:
    """Return the model inside wrappers that would hide its layers from hooks."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(network).__name__}.")
    if isinstance(network, torch.jit.ScriptModule):
        raise TypeError("model must support hooks, got a ScriptModule. Pass it before scripting.")
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap_module(network.module)
    is_compiled = type(network).__name__ == "OptimizedModule"
    return _unwrap_module(next(network.children())) if is_compiled else network


def _wrap_preprocess(network: nn.Module, preprocess: Any, modality: str | None) -> Preprocessing:
    if not callable(preprocess):
        raise TypeError(
            "preprocess must turn one image or text into a tensor, as a torchvision transform or "
            f"a tokenizer does, got {type(preprocess).__name__}."
        )
    if random_steps := list(dict.fromkeys(_find_random_steps(preprocess))):
        raise ValueError(
            f"preprocess has the random steps {random_steps}, so its output is not deterministic. "
            "Pass the evaluation transform."
        )
    preprocess = getattr(preprocess, "image_processor", preprocess)
    if is_instance_of(preprocess, "transformers", "PreTrainedTokenizerBase"):
        return Tokenization(preprocess, network)
    if is_instance_of(preprocess, "transformers", "ImageProcessingMixin"):
        return ImageFunction(partial(preprocess, return_tensors="pt"))
    return TextFunction(preprocess) if modality == "text" else ImageFunction(preprocess)


def _find_random_steps(transform: object) -> Iterator[str]:
    """Yield the class names of the random transforms in ``transform``, at any depth."""
    if _RANDOM_STEP_PATTERN.match(name := type(transform).__name__):
        yield name
    children = transform.children() if isinstance(transform, nn.Module) else ()
    steps = getattr(transform, "transforms", ())
    for step in (*children, *(steps if isinstance(steps, list | tuple) else [steps])):
        yield from _find_random_steps(step)


def _find_head(network: nn.Module, name: str | None) -> nn.Module | None:
    if name is None:
        return None
    modules = dict(network.named_modules(remove_duplicate=False))
    inner_name = str(name).removeprefix("module.").removeprefix("_orig_mod.")
    for candidate in (name, inner_name):
        if candidate in modules:
            return modules[candidate]
    linear_names = [path for path, module in modules.items() if is_linear(module)]
    raise ValueError(
        f"head must name a submodule of the model, got {name!r}. Its last linear layers are "
        f"{linear_names[-3:]}. Omit head to use the one that computes the logits."
    )


def _run_network(
    network: nn.Module, inputs: ModelInputs, head: nn.Module | None, output: str
) -> dict[str, Tensor]:
    dtypes = (weight.dtype for weight in network.parameters() if weight.is_floating_point())
    dtype = next(dtypes, None)
    inputs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    try:
        return _compute_outputs(network, _select_arguments(network, inputs), head, output)
    except (RuntimeError, ValueError) as error:
        # Images are decoded to RGB, so a grayscale image has three equal channels.
        if isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.shape[1] == 3:
            if (inputs == inputs[:, :1]).all():
                with suppress(RuntimeError, ValueError):
                    return _compute_outputs(network, inputs[:, :1].contiguous(), head, output)
            elif "1 channels" in str(error):
                error.add_note("The images are in color. Add Grayscale() to preprocess.")
        raise


def _select_arguments(network: nn.Module, inputs: ModelInputs) -> ModelInputs:
    """Drop the optional outputs of a tokenizer for which ``forward`` has no parameter."""
    if isinstance(inputs, Tensor) or "input_ids" not in inputs:
        return inputs
    parameters = inspect.signature(network.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return inputs
    if "input_ids" in parameters:
        unused_names = set(_OPTIONAL_TOKENIZER_OUTPUTS) - parameters.keys()
        return {name: value for name, value in inputs.items() if name not in unused_names}
    if len(parameters) == 1:
        return inputs["input_ids"]
    raise TypeError(
        f"The model's forward has the parameters {list(parameters)}, but preprocess returns "
        f"{list(inputs)}. Pass a function that returns a dict with the parameters' names, and "
        "modality='text'."
    )


def _compute_outputs(
    network: nn.Module, inputs: ModelInputs, head: nn.Module | None, output: str
) -> dict[str, Tensor]:
    row_count = len(inputs if isinstance(inputs, Tensor) else next(iter(inputs.values())))

    def run_forward() -> object:
        result = call_module(network, inputs)
        if isinstance(result, Mapping) and "pooler_output" in result and "logits" not in result:
            if output == "both":
                raise ValueError(
                    f"{type(network).__name__} returns {list(result)} and no 'logits'. For a model "
                    "that only embeds, pass output='embedding'."
                )
            return result["pooler_output"]
        return result

    if output != "embedding":
        features, logits = run_classifier(network, run_forward, row_count, head)
        return {"features": features} | ({"logits": logits} if output == "both" else {})
    result = run_forward()
    tensors = list_outputs(result, row_count)
    if not tensors or (isinstance(result, Mapping) and len(tensors) > 1):
        raise TypeError(
            "For output='embedding', the model must return one tensor, a tuple that starts with "
            f"it, or a dict with 'pooler_output', got {type(result).__name__}. Wrap it in a module "
            "that does."
        )
    return {"features": tensors[0]}
