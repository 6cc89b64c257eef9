"""The predictors of paper 1, appendix I."""

import math

from rashomon_rep._utils import Float32Array
from rashomon_rep.regression.layers import Layers

N_HEADS = 8
_N_BLOCKS = 2


def run_mlp(layers: Layers, x: Float32Array, width: int) -> Float32Array:
    """Equations 17 and 18."""
    return _run_head(layers, layers.dropout(layers.gelu(layers.linear("input", x, width))))


def run_residual_ffn(layers: Layers, x: Float32Array, width: int) -> Float32Array:
    """Equations 19 to 22."""
    u = layers.layer_norm("input.norm", layers.linear("input", x, width))
    u = layers.dropout(layers.gelu(u))
    for block in range(_N_BLOCKS):
        u = u + _run_feed_forward(layers, f"block{block}", u, width)
    return _run_head(layers, layers.layer_norm("output.norm", u))


def run_transformer(layers: Layers, x: Float32Array, width: int) -> Float32Array:
    """Equations 23 to 31."""
    u = layers.dropout(layers.gelu(layers.linear("input", x, width)))
    u = layers.layer_norm("input.norm", u)
    tokens = layers.prepend_token(layers.embedding("cls", (width,)), u)
    tokens = tokens + layers.embedding("positions", (2, width))
    for block in range(_N_BLOCKS):
        # The output reads only the CLS token, so the last block need not update the other.
        n_updated = 1 if block == _N_BLOCKS - 1 else 2
        attended = _run_self_attention(layers, f"attention{block}", tokens, n_updated)
        tokens = tokens[:, :n_updated] + attended
        tokens = tokens + _run_feed_forward(layers, f"block{block}", tokens, 4 * width)
    return _run_head(layers, layers.layer_norm("output.norm", tokens[:, 0]))


ARCHITECTURES = frozendict(residual_ffn=run_residual_ffn, mlp=run_mlp, transformer=run_transformer)


def _run_feed_forward(layers: Layers, name: str, x: Float32Array, inner_width: int) -> Float32Array:
    inner = layers.linear(f"{name}.inner", layers.layer_norm(f"{name}.norm", x), inner_width)
    inner = layers.dropout(layers.gelu(inner))
    return layers.dropout(layers.linear(f"{name}.outer", inner, x.shape[-1]))


def _run_self_attention(
    layers: Layers, name: str, tokens: Float32Array, n_queries: int
) -> Float32Array:
    n_rows, _, width = tokens.shape
    head_width = width // N_HEADS
    normed = layers.layer_norm(f"{name}.norm", tokens)

    def to_heads(role: str, x: Float32Array) -> Float32Array:
        projected = layers.linear(f"{name}.{role}", x, width)
        return projected.reshape(n_rows, -1, N_HEADS, head_width).swapaxes(1, 2)

    scores = to_heads("query", normed[:, :n_queries]) @ to_heads("key", normed).swapaxes(2, 3)
    attention = layers.dropout(layers.softmax(scores / math.sqrt(head_width)))
    mixed = (attention @ to_heads("value", normed)).swapaxes(1, 2).reshape(n_rows, -1, width)
    return layers.dropout(layers.linear(f"{name}.outer", mixed, width))


def _run_head(layers: Layers, x: Float32Array) -> Float32Array:
    return layers.sigmoid(layers.linear("output", x, 1))
