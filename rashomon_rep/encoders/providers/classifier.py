"""Extraction of the features and the logits from one forward pass of a user's classifier.

Hooks record the calls of linear layers. The call whose result explains the model's output is the
head: its input is the features, and its result is the logits.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

# A head with a low-rank adapter makes three calls: base, down-projection and up-projection.
_MAX_CALLS_PER_HEAD = 3
_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    partial(torch.softmax, dim=1),
    partial(torch.log_softmax, dim=1),
    torch.sigmoid,
    nn.functional.logsigmoid,
)


class _Call(NamedTuple):
    layer: nn.Module
    features: Tensor
    result: Tensor


class _Match(NamedTuple):
    """The call that an output comes from. If not ``is_exact``, further arithmetic follows it."""

    call_index: int
    features: Tensor
    logits: Tensor
    is_exact: bool


def is_linear(module: nn.Module) -> bool:
    is_pointwise = isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1)
    return is_pointwise or isinstance(module, nn.Linear)


def as_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Restore the axes that ``squeeze`` removed, and remove the singleton axes of pooling."""
    if tensor.ndim < 2:
        return tensor.reshape(1, -1) if row_count == 1 else tensor.reshape(-1, 1)
    is_vector = sum(size > 1 for size in tensor.shape[1:]) <= 1
    return tensor.flatten(1) if is_vector else tensor


def list_outputs(output: object, row_count: int) -> list[Tensor]:
    """Return the output named ``logits``, or else every tensor in ``output``."""
    if isinstance(output, Tensor):
        return [as_rows(output, row_count)]
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    elif hasattr(output, "logits"):
        output = [output.logits]
    items = output if isinstance(output, tuple | list) else ()
    return [tensor for item in items for tensor in list_outputs(item, row_count)]


def run_classifier(
    network: nn.Module, forward: Callable[[], object], row_count: int, head: nn.Module | None
) -> tuple[Tensor, Tensor]:
    """Call ``forward``, which runs ``network``, and return the features and the logits."""
    calls: list[_Call] = []
    head_inputs: list[Tensor] = []
    head_outputs: list[Tensor] = []

    def record_linear(layer: nn.Module, args: tuple, kwargs: dict, result: Tensor) -> None:
        features = as_rows([*args, *kwargs.values()][0], row_count)
        # One score for each token, of shape (n, n_tokens, 1), is not a vector of class scores.
        result = as_rows(result, row_count) if features.ndim == 2 else result
        calls.append(_Call(layer, features, result))
        # Token sequences and feature maps are large, so only the latest are retained.
        if len(calls) > _MAX_CALLS_PER_HEAD and calls[-_MAX_CALLS_PER_HEAD - 1].result.ndim > 2:
            del calls[-_MAX_CALLS_PER_HEAD - 1]

    def record_head_input(_: nn.Module, args: tuple, kwargs: dict) -> None:
        # The head may modify its input in place.
        tensors = list_outputs([*args, *kwargs.values()][:1], row_count)
        head_inputs[:] = [tensor.clone() for tensor in tensors]

    def record_head_output(_: nn.Module, args: tuple, result: object) -> None:
        head_outputs[:] = list_outputs(result, row_count)

    with ExitStack() as hooks:
        if head is not None:
            hooks.enter_context(head.register_forward_pre_hook(record_head_input, with_kwargs=True))
            hooks.enter_context(head.register_forward_hook(record_head_output))
        for layer in filter(is_linear, (network if head is None else head).modules()):
            hooks.enter_context(layer.register_forward_hook(record_linear, with_kwargs=True))
        outputs = list_outputs(forward(), row_count)

    head_features = head_inputs[0] if len(head_inputs) == 1 and head_inputs[0].ndim == 2 else None
    if head is not None and head_features is not None:
        # The head itself has the lowest priority, because it may include the final activation.
        calls[:0] = [_Call(head, head_features, output) for output in head_outputs[:1]]
    candidates = [output for output in outputs if output.ndim == 2 and len(output) == row_count]
    matches = [match for output in candidates if (match := _match_output(output, calls))]
    if len(outputs) > 1:
        matches = _select_logits(matches, calls, prefer_exact=head is not None)
        if head is None:
            matches = [match for match in matches if not _is_head_input(match, candidates, network)]
    if len(matches) > 1:
        names = {layer: name for name, layer in network.named_modules()}
        raise ValueError(
            f"The model returns the outputs of {len(matches)} heads, which end in the layers "
            f"{[names[calls[match.call_index].layer] for match in matches]}. Pass head=, the name "
            "of the submodule that computes the logits, or wrap the model to return only those."
        )
    if matches:
        # A head that takes feature maps or tokens pools them itself, before its last layer.
        return matches[0].features if head_features is None else head_features, matches[0].logits
    if head_features is not None and len(outputs) == len(candidates) == 1:
        return head_features, outputs[0]
    raise ValueError(
        "Cannot find the head that computes the model's outputs, of shapes "
        f"{[tuple(output.shape) for output in outputs]}. Pass head=, the name of the submodule "
        "that turns one vector for each sample into its logits. For a model that only embeds, "
        "pass output='embedding'."
    )


def _match_output(output: Tensor, calls: list[_Call]) -> _Match | None:
    """Find the last call that explains ``output``, up to a scale, or else one of its shape."""
    if not output.is_floating_point():
        return None
    shape_matches: list[_Match] = []
    for index, (layer, features, result) in reversed(list(enumerate(calls))):
        if result.ndim == 4 and isinstance(layer, nn.Conv2d):
            features, result = features.mean(dim=(2, 3)), result.mean(dim=(2, 3))
        elif result.ndim == 3 and result.shape[::2] == output.shape:
            # A decoder scores every token, and returns the scores of one.
            is_returned = (result == output[:, None]).all(dim=2)
            if is_returned.any(dim=1).all():
                selection = torch.arange(len(output)), is_returned.int().argmax(dim=1)
                features, result = features[selection], result[selection]
        if result.shape == output.shape:
            if _is_activation_of(output, result):
                return _Match(index, features, result, is_exact=True)
            features = _get_adapter_input(calls[: index + 1], features)
            if _is_rescaled(output, result):
                return _Match(index, features, output, is_exact=False)
            shape_matches.append(_Match(index, features, output, is_exact=False))
    if not shape_matches:
        return None
    # Of parallel branches, an adapter's up-projection has the narrowest input.
    min_index = shape_matches[0].call_index - _MAX_CALLS_PER_HEAD + 1
    branches = [match for match in shape_matches if match.call_index >= min_index]
    match = max(branches, key=lambda branch: branch.features.shape[1])
    return match._replace(logits=output.log()) if _is_distribution(output) else match


def _is_activation_of(output: Tensor, result: Tensor) -> bool:
    """Whether ``output`` is ``result``, or its softmax, sigmoid or the logarithm of either."""
    tolerance = max(1e-5, 2 * torch.finfo(result.dtype).eps)
    output, result = output.float(), result.float()
    return torch.equal(output, result) or any(
        torch.allclose(activation(result), output, rtol=tolerance, atol=tolerance / 100)
        for activation in _ACTIVATIONS
    )


def _is_rescaled(output: Tensor, result: Tensor) -> bool:
    first, second = (nn.functional.normalize(tensor.float()) for tensor in (output, result))
    return output.shape[1] > 1 and torch.allclose(first, second, rtol=0, atol=1e-6)


def _is_distribution(output: Tensor) -> bool:
    tolerance = max(1e-6, torch.finfo(output.dtype).eps)
    is_normalized = ((output.float().sum(dim=1) - 1).abs() <= tolerance).all()
    return output.shape[1] > 1 and bool(is_normalized and (output >= 0).all())


def _get_adapter_input(calls: list[_Call], default: Tensor) -> Tensor:
    """If the last two calls are the bias-free factors of one matrix, return the first's input."""
    if len(calls) > 1:
        down, up = calls[-2:]
        has_bias = any(getattr(call.layer, "bias", True) is not None for call in (down, up))
        if not has_bias and down.features.ndim == 2 and torch.equal(down.result, up.features):
            return down.features
    return default


def _select_logits(matches: list[_Match], calls: list[_Call], prefer_exact: bool) -> list[_Match]:
    """Return one match for each head, without the outputs that are a later layer's features."""
    selected: list[_Match] = []
    for match in sorted(matches, key=lambda match: not match.is_exact):
        is_features = any(
            call.features.shape == match.logits.shape != call.result.shape
            for call in calls[match.call_index + 1 :]
        )
        # In a batch of one, a scalar loss has the shape of a binary head's result.
        is_exact_preferred = prefer_exact or (match.logits.numel() == 1 and not match.is_exact)
        is_redundant = any(
            (is_exact_preferred and other.is_exact and other.call_index == match.call_index)
            or _has_same_probabilities(match.logits, other.logits)
            for other in selected
        )
        if not (is_features or is_redundant):
            selected.append(match)
    return selected


def _has_same_probabilities(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if first.shape[1] > 1:
        first, second = first.softmax(dim=1), second.softmax(dim=1)
    return torch.allclose(first.float(), second.float())


def _is_head_input(match: _Match, outputs: list[Tensor], network: nn.Module) -> bool:
    """Whether a weight outside any linear layer, as in ArcFace, maps this output to another."""
    width = match.logits.shape[1]
    other_widths = {output.shape[1] for output in outputs} - {width}
    return any(
        {width, other_width} == set(weight.shape)
        for module in network.modules()
        if not is_linear(module)
        for weight in module.parameters(recurse=False)
        for other_width in other_widths
    )
