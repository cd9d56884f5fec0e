"""Hypotheses for Philox: the stream is made again with one thing changed."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxcube.golden.comparing._sides import Listing
from jaxcube.golden.comparing.diagnosis._trial import Hypothesis, Sample, Trial
from jaxcube.golden.comparing.rules._base import Rule
from jaxcube.golden.files._storage import wide

_WORD = 2**32
_NEAR = 1 << 12  # blocks on either side of the right one, among which a wrong one is sought
_TO_FLOAT: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "the low 23 bits": lambda word: word % 2**23 / 2**23,
    "the high 23 bits": lambda word: (word >> 9) / 2**23,
    "the high 24 bits": lambda word: (word >> 8) / 2**24,
    **{f"only {n} bits": lambda word, n=n: word % 2**n / 2**23 for n in range(16, 23)},
    "the low 24 bits": lambda word: word % 2**24 / 2**24,
    "the whole word over 2^32": lambda word: word / _WORD,
    "the signed word over 2^32": lambda word: word.astype(np.int32) / _WORD,
    "the low 23 bits, with the 1 not subtracted": lambda word: 1 + word % 2**23 / 2**23,
    "the word's own bits": lambda word: word.astype(np.uint32).view(np.float32),
}


@dataclasses.dataclass(frozen=True)
class _Stream:
    dtype: np.dtype
    columns: int
    stride: int
    key: int
    counter: int
    rounds: int
    per_block: int = 1  # that the counter goes up by
    carry_bits: int = 128  # of the counter that a carry reaches
    counting_word: int = 0
    multipliers: tuple[int, int] = (0xD2511F53, 0xCD9E8D57)
    key_steps: tuple[int, int] = (0x9E3779B9, 0xBB67AE85)
    product: str = "unsigned"
    to_float: str = "the low 23 bits"

    def __call__(self, index: np.ndarray) -> np.ndarray:
        return self.at(index // self.columns * self.stride + index % self.columns)

    def at(self, position: np.ndarray) -> np.ndarray:
        reach = 2**self.carry_bits
        blocks = (position // 4).astype(object) * (self.per_block * _WORD**self.counting_word)
        counter = self.counter - self.counter % reach + (self.counter + blocks) % reach
        c = [(counter // _WORD**word % _WORD).astype(np.uint64) for word in range(4)]
        for round in range(self.rounds):
            k0, k1 = ((self.key // _WORD**n + round * self.key_steps[n]) % _WORD for n in (0, 1))
            (high0, low0), (high1, low1) = map(self._times, c[::2], self.multipliers, strict=True)
            c = [high1 ^ c[1] ^ k0, low1, high0 ^ c[3] ^ k1, low0]
        words = np.choose(position % 4, c)
        if self.dtype == np.float32:
            words = _TO_FLOAT[self.to_float](words)
        return wide(words.astype(self.dtype))

    def _times(self, word: np.ndarray, multiplier: int) -> tuple[np.ndarray, np.ndarray]:
        full = word * np.uint64(multiplier)
        if self.product == "signed":
            full = (word.astype(np.int32) * np.int64(multiplier - _WORD)).astype(np.uint64)
        high, low = full >> 32, full % _WORD
        return {"exchanged": (low, high), "short": (high * 0, low)}.get(self.product, (high, low))


def hypotheses(rule: Rule, case: Listing, mismatches: np.ndarray) -> Trial:
    options, layout = case.manifest.options, rule.subject.golden.layout
    width = layout.shape[-1]
    numbers = (options["key"], options["counter"], options["rounds"])
    right = _Stream(layout.dtype, width, options.get("stride", width), *numbers)
    sample = Sample.drawn(rule, mismatches, 64)
    return sample, right, _others(right, sample)


def _others(right: _Stream, sample: Sample) -> Iterator[Hypothesis]:
    def changed(text: str, **changes: Any) -> Hypothesis:
        return Hypothesis("stream", text, copy.replace(right, **changes))

    for rounds in range(1, 21):
        yield changed(f"wrong number of rounds: {rounds}, not {right.rounds}", rounds=rounds)
    high, low = divmod(right.key, _WORD)
    for text, key in {
        "the key's two words are swapped": low * _WORD + high,
        "the key's high word is dropped": low,
        "the key's low word is used for both": low * _WORD + low,
        "the key is ignored": 0,
    }.items():
        yield changed(text, key=key)
    w = [right.counter // _WORD**n % _WORD for n in range(4)]
    for text, words in {
        "the counter is ignored, and starts at 0": [0],
        "the counter's two high words are dropped": w[:2],
        "only the counter's lowest word is used": w[:1],
        "the counter's words are reversed": w[::-1],
        "the counter's two low words are swapped": [w[1], w[0], *w[2:]],
        "the counter's two high words are swapped": [*w[:2], w[3], w[2]],
        "the counter's halves are swapped": w[2:] + w[:2],
    }.items():
        counter = sum(word * _WORD**n for n, word in enumerate(words))
        yield changed(text, counter=counter)
        for word in (1, 2, 3) if sorted(words) == sorted(w) else ():
            yield changed(text, counter=counter, counting_word=word, carry_bits=128)
    for word in (1, 2, 3):
        yield changed(f"lost carry: the counter wraps at {32 * word} bits", carry_bits=32 * word)
        yield changed(f"the counter goes up in word {word}, not in word 0", counting_word=word)
    yield changed("the counter goes up for each word, not for each block of 4", per_block=4)
    yield changed("the counter never goes up", per_block=0)
    yield changed("the counter goes up by 2 for each block", per_block=2)
    for stride in (right.columns, 4 * right.stride, 0):
        text = f"wrong stride: rows start {stride} words apart in the stream, not {right.stride}"
        yield changed(text, stride=stride)

    first, second = right.key_steps
    yield changed("the key is not bumped between rounds", key_steps=(0, 0))
    yield changed("only one word of the key is bumped between rounds", key_steps=(first, 0))
    yield changed("only one word of the key is bumped between rounds", key_steps=(0, second))
    yield changed("the key's two increments are swapped", key_steps=(second, first))
    early = (high + second) % _WORD * _WORD + (low + first) % _WORD
    yield changed("the key is bumped before the first round", key=early)
    yield changed("the two multipliers are swapped", multipliers=right.multipliers[::-1])
    yield changed("the products are signed, not unsigned", product="signed")
    yield changed("the high and low words of the products are swapped", product="exchanged")
    yield changed("the products have 32 bits, so their high words are lost", product="short")
    for name in _TO_FLOAT:
        yield changed(f"wrong conversion to float: {name}, not {right.to_float}", to_float=name)
    yield from _offsets(right, sample)


def _offsets(right: _Stream, sample: Sample) -> Iterator[Hypothesis]:
    """The wrong value that comes first is sought in the stream around its place."""
    first = int(sample.wrong.argmax())
    row, column = divmod(int(sample.index[first]), right.columns)
    shifts = np.arange(-4 * _NEAR, 4 * _NEAR)

    def shifted(shift: int, index: np.ndarray) -> np.ndarray:
        return right.at(index // right.columns * right.stride + index % right.columns + shift)

    near = right.at(row * right.stride + column + shifts)
    for shift in shifts[near == sample.actual[first]].tolist():
        amount = f"{shift:+} words" if shift % 4 else f"{shift // 4:+} on the counter"
        yield Hypothesis("stream", f"wrong offset in the stream: {amount}", partial(shifted, shift))
        if row and shift % row == 0:
            stride = right.stride + shift // row
            text = (
                f"wrong stride: rows start {stride} words apart in the stream, not {right.stride}"
            )
            yield Hypothesis("stream", text, copy.replace(right, stride=stride))
