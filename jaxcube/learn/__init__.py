"""From float weights and their activations to quantized layers and checkpoints."""

from jaxcube.learn._calibrate import calibrate
from jaxcube.learn._factors import factorize, hadamard
from jaxcube.learn._fold import fold
from jaxcube.learn._layers import FakeQuantLinear, QuantLinear
from jaxcube.learn._parameters import Parameters
from jaxcube.learn._refine import log_noise
from jaxcube.learn._report import Report, Sqnr, plot, report
from jaxcube.learn._statistics import Statistics
from jaxcube.learn._transform import Transform
from jaxcube.learn.storage import export_vllm_ascend, import_vllm_ascend, load, save

__all__ = [
    "FakeQuantLinear",
    "Parameters",
    "QuantLinear",
    "Report",
    "Sqnr",
    "Statistics",
    "Transform",
    "calibrate",
    "export_vllm_ascend",
    "factorize",
    "fold",
    "hadamard",
    "import_vllm_ascend",
    "load",
    "log_noise",
    "plot",
    "report",
    "save",
]
