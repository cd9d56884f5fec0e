"""Text from a prompt."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcube.core.arguments import flag, integer
from jaxcube.models._decode import Decoder, draw, room_for
from jaxcube.models._folder import Name, open_model
from jaxcube.models._kv_cache import kv_quantizers, with_cache
from jaxcube.models._text import Tokenizer

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


def generate(model: Name, prompt: str, **options: Any) -> str:
    """The whole text that `stream` gives in pieces, with the same options."""
    return "".join(stream(model, prompt, **options))


def stream(
    model: Name,
    prompt: str,
    *,
    max_tokens: int = 128,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool = True,
    kv_bits: int | None = None,
) -> Iterator[str]:
    """The model's answer, piece by piece as it is written.

    Args:
        model: a float or quantized model's folder, or a name on the Hugging Face Hub.
        prompt: a user's turn if the model has a chat template, and otherwise text to continue.
        max_tokens: the most tokens to write. The end of the model's context stops it too.
        temperature: 0 takes the likeliest token, and a positive number samples with `seed`.
        chat: False continues the prompt as it is, even if there is a chat template.
        kv_bits: 4 quantizes the keys and the values in the cache.
    """
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and not negative, got {temperature}")
    most, rng = integer("max_tokens", max_tokens), np.random.default_rng(integer("seed", seed, 0))
    own = open_model(model)
    config, tokenizer, quantizers = own.config, Tokenizer(own), kv_quantizers(own, kv_bits)
    ids = tokenizer.prompt(prompt, flag("chat", chat))
    if not 0 < len(ids) < config.longest:
        raise ValueError(f"the prompt must have 1 to {config.longest - 1} tokens, got {len(ids)}")
    most = min(most, config.longest - len(ids))

    def tokens() -> Iterator[int]:
        blocks = [with_cache(own.block(i), quantizer) for i, quantizer in enumerate(quantizers)]
        shape = 2, room_for(len(ids) + most), 1, config.kv_heads, config.head_dim
        caches = [np.zeros(shape, np.float32) for _ in blocks]
        decoder = Decoder(own, blocks.__getitem__, caches.__getitem__)
        new, stops = ids, tokenizer.stop_tokens()
        for _ in range(most):
            logits = decoder.feed(np.array([new]))
            if temperature:
                new = draw(logits, np.float32([temperature]), rng.random(1, np.float32)).tolist()
            else:
                new = [int(np.asarray(logits).argmax())]
            if new[0] in stops:
                return
            yield new[0]

    return _pieces(tokenizer, ids, tokens())


def _pieces(tokenizer: Tokenizer, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    """A token is decoded after those before it, which decide its spaces and may begin its bytes."""
    shown = prompt[-4:]
    waiting: list[int] = []

    def added() -> str:
        return tokenizer.decode(shown + waiting)[len(tokenizer.decode(shown)) :]

    for token in tokens:
        waiting.append(token)
        if (piece := added()) and not piece.endswith(_UNFINISHED):
            yield piece
            shown, waiting = waiting, []
    if piece := added():
        yield piece
