"""Perplexity, and KL divergence from another model. One block is in memory at a time."""

import math
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcube.core.arguments import integer
from jaxcube.core.host import to_numpy
from jaxcube.models import _forward
from jaxcube.models._folder import Model, Name, open_model
from jaxcube.models._kv_cache import kv_quantizers, with_cache
from jaxcube.models._progress import Progress, silent
from jaxcube.models._text import MOST_WINDOWS, Tokenizer, as_text, cut_windows, window_length

_WINDOWS = 8
_SCORED = 512  # tokens, whose logits are in memory at a time


class Quality(NamedTuple):
    """`kl` is the mean over tokens of KL(against || model) in nats, or None with no such model."""

    perplexity: float
    kl: float | None
    windows: int
    length: int


def evaluate(
    model: Name,
    text: str | os.PathLike[str],
    *,
    against: Name | None = None,
    kv_bits: int | None = None,
    windows: int | None = None,
    length: int | None = None,
    progress: Progress = silent,
) -> Quality:
    """Score a float or quantized model on windows of a text. Quantized linears multiply codes.

    Args:
        model: a folder, or a name on the Hugging Face Hub.
        text: the path of a UTF-8 file.
        against: the model to measure the KL divergence from. Its KV cache stays in float.
        kv_bits: 4 quantizes the keys and the values of `model`.
        windows: how many. By default 8, or as many as the text holds.
        length: the tokens in a window. By default 512.
        progress: called with a stage, the steps done, and the steps in all.
    """
    words, own = as_text(text), open_model(model)
    models = [own] if against is None else [own, open_model(against)]
    length = min(window_length(each, length) for each in models)
    most = _WINDOWS if windows is None else integer("windows", windows, 1, MOST_WINDOWS)
    least = 1 if windows is None else most
    tokens, *others = (cut_windows(Tokenizer(m), words, most, length, least) for m in models)
    if others and not (
        own.config.vocabulary == models[1].config.vocabulary and np.array_equal(tokens, others[0])
    ):
        raise ValueError(f"{model} and {against} have different tokens, so KL has no meaning")
    streams = [final_stream(own, tokens, kv_bits, progress)]
    streams += [final_stream(other, tokens, None, progress) for other in models[1:]]
    return score(list(zip(models, streams, strict=True)), tokens)


def logits(model: Name, tokens: ArrayLike, *, kv_bits: int | None = None) -> np.ndarray:
    """Float32 logits `[..., length, vocabulary]` for token numbers `[..., length]`."""
    own, ids = open_model(model), to_numpy(tokens, "tokens")
    if ids.dtype.kind not in "iu" or not ids.ndim or not ids.size:
        raise ValueError(f"tokens must be integers [..., length], got {ids.dtype} {ids.shape}")
    integer("the number of tokens", ids.shape[-1], 1, own.config.longest)
    for extreme in ids.min(), ids.max():
        integer("each token", extreme, 0, own.config.vocabulary - 1)
    stream, head = final_stream(own, ids.reshape(-1, ids.shape[-1]), kv_bits), own.head()
    return np.reshape([_forward.logits(own.config, *head, h) for h in stream], (*ids.shape, -1))


def final_stream(
    model: Model, windows: np.ndarray, kv_bits: int | None = None, progress: Progress = silent
) -> list[Array]:
    """The residual stream of each window after the last block."""
    quantizers, stream = kv_quantizers(model, kv_bits), model.embed(windows)
    for index, quantizer in enumerate(quantizers):
        block = with_cache(model.block(index), quantizer)
        stream = [jax.block_until_ready(_forward.run_block(block, h)) for h in stream]
        progress("Evaluating", index + 1, len(quantizers))
    return stream


def score(streams: list[tuple[Model, list[Array]]], windows: np.ndarray) -> Quality:
    """From a model with its final stream, and perhaps the one to measure it against."""
    heads, parts = [(model.config, *model.head()) for model, _ in streams], []
    for i, window in enumerate(windows):
        following = np.roll(window, -1)
        for start in range(0, len(window), _SCORED):
            some = slice(start, start + _SCORED)
            pairs = zip(heads, streams, strict=True)
            scores = [_forward.logits(*head, stream[i][0, some]) for head, (_, stream) in pairs]
            parts.append(np.asarray(_losses(following[some], scores[0], scores[-1]), np.float64))
    losses, divergences = np.concatenate(parts, 1).reshape(2, *windows.shape)
    # The last token of a window has nothing to predict.
    if not (loss := losses[:, :-1].mean()) < math.inf:
        raise ValueError(f"{streams[0][0].folder} gives logits that are not finite")
    kl = max(float(divergences.mean()), 0.0) if len(streams) > 1 else None
    return Quality(float(np.exp(loss)), kl, *windows.shape)


@jax.jit
def _losses(following: Array, scores: Array, reference: Array) -> Array:
    own, wanted = jax.nn.log_softmax(scores), jax.nn.log_softmax(reference)
    chosen = jnp.take_along_axis(own, following[:, None], 1)[:, 0]
    return jnp.stack([-chosen, (jnp.exp(wanted) * (wanted - own)).sum(1)])
