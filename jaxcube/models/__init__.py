"""Hugging Face language models: quantize one for vllm-ascend, measure it, and talk to it."""

from jaxcube.models import _extra  # noqa: F401
from jaxcube.models._evaluate import Quality, evaluate, logits
from jaxcube.models._generate import generate, stream
from jaxcube.models._progress import Progress
from jaxcube.models.quantizing._plan import Plan, plan
from jaxcube.models.quantizing._run import Result, quantize

eval = evaluate  # the name of the command

__all__ = [
    "Plan",
    "Progress",
    "Quality",
    "Result",
    "evaluate",
    "generate",
    "logits",
    "plan",
    "quantize",
    "stream",
]
