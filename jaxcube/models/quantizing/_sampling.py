"""Calibration text that the model writes itself, which covers more than any one document does."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxcube.core.integers import ceil_div
from jaxcube.models._decode import Decoder, draw, room_for
from jaxcube.models._progress import Progress
from jaxcube.models._text import Tokenizer
from jaxcube.models.quantizing._openings import OPENINGS, REQUESTS

# Many short pieces cover more subjects than a few long ones, and share each reading of a weight.
_PIECE, _BATCH = 128, 256
_TEMPERATURES = 0.8, 1.1


def sample_windows(
    tokenizer: Tokenizer, count: int, length: int, scratch: Path, progress: Progress
) -> np.ndarray:
    """`[count, length]` tokens. Each window is a few independent pieces, one after the other."""
    rng, per_window = np.random.default_rng(0), ceil_div(length, _PIECE)
    size, total = ceil_div(length, per_window), count * per_window
    batches = ceil_div(total, _BATCH)
    pieces = _openings(tokenizer, batches * ceil_div(total, batches), size, rng)
    for done, batch in enumerate(np.split(pieces, batches)):
        for position in _complete(tokenizer, batch, scratch, rng):
            progress("Writing calibration text", done * (size - 1) + position, batches * (size - 1))
    return rng.permutation(pieces)[:total].reshape(count, -1)[:, :length]


def _openings(tokenizer: Tokenizer, count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Pieces with their first tokens, and -1 for the rest."""
    pieces, start = np.full((count, size), -1, np.int32), tokenizer.encode("", special=True)[:1]
    known = min(len(tokenizer.own), tokenizer.model.config.vocabulary)
    fixed = [_prompt(tokenizer, text, False) for text in OPENINGS] * 4
    fixed += [_prompt(tokenizer, text, True) for text in REQUESTS] * 2
    for piece, choice in zip(pieces, rng.permutation(max(count, _BATCH)) % _BATCH, strict=False):
        ids = fixed[choice] if choice < len(fixed) else []
        if not 0 < len(ids) <= size // 2:
            ids = [*start, int(rng.integers(known))]
        piece[: len(ids)] = ids[:size]
    return pieces


def _prompt(tokenizer: Tokenizer, text: str, chat: bool) -> list[int]:
    try:
        return tokenizer.prompt(text, chat)
    except Exception:  # a small vocabulary may not spell it, and any other opening will do
        return []


def _complete(
    tokenizer: Tokenizer, pieces: np.ndarray, scratch: Path, rng: np.random.Generator
) -> Iterator[int]:
    """Fill the pieces in, and yield each position when it is done."""
    model, (batch, size) = tokenizer.model, pieces.shape
    shape = 2, room_for(size), batch, model.config.kv_heads, model.config.head_dim
    temperatures = np.asarray(rng.uniform(*_TEMPERATURES, batch), np.float32)
    # A piece never ends early, because a chat model would start a chat turn after it.
    never = np.isin(np.arange(model.config.vocabulary), [*tokenizer.stop_tokens()])
    penalty = np.where(never, -np.inf, 0).astype(np.float32)[None]
    # Weights and caches are both read anew for each token, so that memory holds one block of each.
    with tempfile.TemporaryFile(dir=scratch) as file:
        for _ in range(model.config.depth):  # a full disk fails here, and not in a mapped page
            file.write(bytes(2 * math.prod(shape)))
        file.flush()

        def cache(index: int) -> np.ndarray:
            return np.asarray(
                np.memmap(file, jnp.bfloat16, "r+", index * 2 * math.prod(shape), shape)
            )

        decoder = Decoder(model, lambda index: model.block(index).rough(), cache, rough=True)
        for position in range(1, size):
            logits = decoder.feed(pieces[:, position - 1 : position]) + penalty
            drawn = np.asarray(draw(logits, temperatures, rng.random(batch, np.float32)))
            pieces[:, position] = np.where(pieces[:, position] < 0, drawn, pieces[:, position])
            yield position
