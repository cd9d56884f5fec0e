"""A whole run: check, write the calibration text, and then round block after block."""

import dataclasses
import hashlib
import importlib.metadata
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcube import learn
from jaxcube.core import files
from jaxcube.core.arguments import flag, integer
from jaxcube.learn import storage
from jaxcube.learn._schemes import as_scheme
from jaxcube.models._folder import EMBEDDING, HEAD, KV_FILE, Model, Name, open_model, prefix
from jaxcube.models._forward import Block, Linear
from jaxcube.models._progress import Progress, silent
from jaxcube.models._text import MOST_WINDOWS, Tokenizer, as_text, cut_windows, window_length
from jaxcube.models.quantizing import _output
from jaxcube.models.quantizing._block import Rounding, Streams
from jaxcube.models.quantizing._plan import Plan, outer_tensors, patterns, plan_for
from jaxcube.models.quantizing._sampling import sample_windows
from jaxcube.models.quantizing._state import State

WINDOWS = 64
_BATCH = 2048  # tokens
_MOST_STEPS = 10**6


class Result(NamedTuple):
    """`sqnr` has, for each quantized linear, the SQNR in dB of its median calibration token."""

    folder: Path
    plan: Plan
    sqnr: dict[str, float]


def quantize(
    model: Name,
    output: str | os.PathLike[str],
    *,
    scheme: str = "w4a4",
    text: str | os.PathLike[str] | None = None,
    skip: Iterable[str] | str = (),
    windows: int | None = None,
    length: int | None = None,
    steps: int = 0,
    force: bool = False,
    progress: Progress = silent,
) -> Result:
    """Write a folder that vllm-ascend serves. The same call resumes a run that was stopped.

    Args:
        model: a folder, or a name on the Hugging Face Hub.
        output: a new or empty folder, or that of an earlier run with these options.
        scheme: "w4a4", "mxfp4" or "w8a8". A width that FlatQuant cannot deploy gets "w8a8".
        text: the path of a UTF-8 file, which gives up to three quarters of the windows. The model
            writes the others itself, so that it does not come to fit that text alone.
        skip: patterns of the linears to keep in float, such as "down_proj" or "layers.0.*".
        windows: how many to calibrate on. By default 64.
        length: the tokens in a window. By default 512.
        steps: gradient steps on each transform.
        force: start again in a folder that holds an earlier run.
        progress: called with a stage, the steps done, and the steps in all.
    """
    folder, kind, force = Path(output), as_scheme(scheme), flag("force", force)
    count = WINDOWS if windows is None else integer("windows", windows, 1, MOST_WINDOWS)
    steps, words = integer("steps", steps, 0, _MOST_STEPS), None if text is None else as_text(text)
    source = open_model(model)
    plan, length = plan_for(source, kind, patterns(skip)), window_length(source, length)
    tokenizer, given = Tokenizer(source), np.zeros((0, length), np.int32)
    if words is not None:
        least, most = 1 if windows is None else max(count // 2, 1), max(3 * count // 4, 1)
        given = cut_windows(tokenizer, words, most, length, least)
    options = {
        "version": importlib.metadata.version("jaxcube"),
        "scheme": kind.name,
        "text": hashlib.sha256(given.tobytes()).hexdigest() if len(given) else None,
        "skip": [name for name, own in plan.linears.items() if not own],
        "windows": count,
        "length": length,
        "steps": steps,
    }
    run = _Run(tokenizer, folder, plan, progress)
    return Result(folder, plan, run.complete(options, given, force))


@dataclasses.dataclass
class _Run:
    tokenizer: Tokenizer
    folder: Path
    plan: Plan
    progress: Progress

    def __post_init__(self) -> None:
        self.model, self.schemes = self.tokenizer.model, self.plan.schemes

    def complete(self, options: dict[str, Any], given: np.ndarray, force: bool) -> dict[str, float]:
        """Do whatever is left to do, and give the SQNR of each linear."""
        model, folder = self.model, self.folder
        _output.read_record(folder)  # refused ahead of reading all the weights
        options |= {"model": _fingerprint(model)}
        with files.staging(folder):  # for its lock, which keeps a second run out
            record = _output.claim(model, folder, options, force)
            if not _output.is_finished(folder):
                _output.copy_side_files(model.folder, folder)
                state = self._resumed() or self._started(given, options["windows"])
                # A correction fits the calibration text, which is the aim only if it is the user's.
                trust = (1 + len(given) / options["windows"]) / 2
                while state.done < model.config.depth:
                    self._next_block(state, options["steps"], trust)
                self._write(model.config.depth, model.shards.read(outer_tensors(model)))
                _output.write_tensors(model, folder / KV_FILE, state.kv)
                record["sqnr"] = {name: state.sqnr[name] for name in self.schemes}
                _output.finish(folder, record, self.schemes, self.plan.size)
            open_model(folder)  # no shard or tensor is missing
            _output.tidy(folder)
        return record["sqnr"]

    def _resumed(self) -> State | None:
        """Where an earlier run stopped. If one of its shards is gone, the work starts again."""
        if not (path := self.folder / _output.STATE).exists():
            return None
        state = State.from_tensors(storage.read_tensors(path)[0])
        shards = (self.folder / _output.shard_name(self.model, i) for i in range(state.done))
        return state if all(map(Path.exists, shards)) else None

    def _started(self, windows: np.ndarray, count: int) -> State:
        length = windows.shape[1]
        if missing := count - len(windows):
            own = sample_windows(self.tokenizer, missing, length, self.folder, self.progress)
            windows = np.concatenate([windows, own])
        # Shuffled, any few windows hold both kinds. Batches of one size are compiled once.
        size = max(n for n in range(1, max(_BATCH // length, 1) + 1) if count % n == 0)
        stream = self.model.embed(np.random.default_rng(0).permutation(windows), size)
        self._save(state := State(Streams(stream, list(stream))))
        return state

    def _next_block(self, state: State, steps: int, trust: float) -> None:
        model, start = self.model, prefix(state.done)
        own = {
            n: self.schemes[start + n] for n in model.config.linears if start + n in self.schemes
        }
        rounding = Rounding(own, steps, trust)
        block = rounding.run(model.block(state.done), state.streams)
        self._write(state.done, storage.to_tensors(_entries(block, start), model.dtype)[0])
        state.advance({start + name: sqnr for name, sqnr in rounding.sqnr.items()}, rounding.kv)
        self._save(state)
        self.progress("Quantizing blocks", state.done, model.config.depth)

    def _write(self, shard: int, tensors: dict[str, Any]) -> None:
        _output.write_tensors(
            self.model, self.folder / _output.shard_name(self.model, shard), tensors
        )

    def _save(self, state: State) -> None:
        _output.write_tensors(self.model, self.folder / _output.STATE, state.tensors())


def _entries(block: Block, start: str) -> dict[str, Any]:
    """The block's layers and float tensors, by their names in a checkpoint."""
    entries: dict[str, Any] = {}
    for own, part in block.parts.items():
        name = start + own
        if isinstance(part, Linear):
            entries[f"{name}.weight"] = part.weight
            entries |= {} if part.bias is None else {f"{name}.bias": part.bias}
        else:
            entries[name if isinstance(part, learn.QuantLinear) else f"{name}.weight"] = part
    return entries


def _fingerprint(model: Model) -> str:
    """A digest of the model, wherever it lies. Reading every weight also finds the bad ones now."""
    digest = hashlib.sha256()
    for name in _output.side_files(model.folder):
        if name.endswith((".json", ".jinja")):
            digest.update((model.folder / name).read_bytes())
    for name in sorted(model.shards.places):
        tensor = model.tensor(name)
        if not np.isfinite(tensor).all():
            raise ValueError(f"{model.folder}: {name} holds NaN or infinity")
        if name == HEAD and model.config.tied_head and (tensor != model.tensor(EMBEDDING)).any():
            raise ValueError(
                f"{model.folder}: {HEAD} differs from the embedding, so vLLM would serve another "
                "model: set tie_word_embeddings to false in its config"
            )
        digest.update(tensor.reshape(-1).view(np.uint8))
    return digest.hexdigest()
