"""The tokenizer, and windows of tokens from a text."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import jinja2
lazy import transformers

from jaxcube.core.arguments import integer
from jaxcube.learn.storage import read_object
from jaxcube.models._folder import Model

LENGTH, MOST_WINDOWS = 512, 2**16
_CHARACTERS = 16  # for each token, which is more than most text needs


class Tokenizer:
    """A model's `tokenizer.json`, read by the generic class so that none of its code runs."""

    def __init__(self, model: Model) -> None:
        if not (model.folder / "tokenizer.json").is_file():
            raise ValueError(f"{model.folder} has no tokenizer.json")
        self.model = model
        try:
            self.own: Any = transformers.PreTrainedTokenizerFast.from_pretrained(model.folder)
        except Exception as error:  # the tokenizers library raises nothing more specific
            raise ValueError(f"the tokenizer in {model.folder} cannot be read: {error}") from None

    def encode(self, text: str, special: bool = False) -> list[int]:
        """With `special`, the text gets the start token if the model expects one."""
        ids = self.own.encode(text, add_special_tokens=special, verbose=False)
        if ids and max(ids) >= (size := self.model.config.vocabulary):
            raise ValueError(
                f"the tokenizer in {self.model.folder} gives the token {max(ids)}, but the model "
                f"has only {size}"
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.own.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def prompt(self, text: str, chat: bool) -> list[int]:
        """The text as a user's turn, if `chat` is set and the model has a template."""
        if not (chat and self.own.chat_template):
            return self.encode(text, special=True)
        turns = [{"role": "user", "content": text}]
        try:
            text = self.own.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template in {self.model.folder} fails: {error}") from None
        return self.encode(text)

    def stop_tokens(self) -> set[int]:
        paths = (self.model.folder / name for name in ("config.json", "generation_config.json"))
        given = [read_object(path).get("eos_token_id") for path in paths if path.is_file()]
        lists = [each if isinstance(each, list) else [each] for each in given]
        tokens = self.own.eos_token_id, *itertools.chain(*lists)
        return {token for token in tokens if token is not None}


def as_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8 text: {error}") from None


def window_length(model: Model, length: int | None) -> int:
    longest = model.config.longest
    return min(LENGTH, longest) if length is None else integer("length", length, 2, longest)


def cut_windows(tokenizer: Tokenizer, text: str, most: int, length: int, least: int) -> np.ndarray:
    """From `least` to `most` windows that do not overlap, as `[windows, length]`.

    The text is cut into `most + 1` equal stretches, and each but the first opens with a window.
    If it is too short for that, the windows follow one another from its start.
    """
    step, opened = len(text) // (most + 1), []
    for start in range(step, step * most + 1, step) if step else ():
        ids = tokenizer.encode(text[start : start + min(step, _CHARACTERS * length)])
        if len(ids) < length:
            ids = tokenizer.encode(text[start : start + step])
        opened.append(ids[:length])
    if opened and all(len(ids) == length for ids in opened):
        return np.array(opened, np.int32)
    ids = tokenizer.encode(text)
    if (count := min(len(ids) // length, most)) < least:
        raise ValueError(
            f"the text is too short: it has {len(ids)} tokens, and {least * length} are needed "
            f"({least} x {length}). Give more text, or lower --windows or --length"
        )
    return np.array(ids[: count * length], np.int32).reshape(count, length)
