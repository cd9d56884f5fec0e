"""Quantized layers on disk: jaxcube's own checkpoint, and the layout that vllm-ascend loads."""

from jaxcube.learn.storage._checkpoint import load, save
from jaxcube.learn.storage._tensors import read_shards
from jaxcube.learn.storage._vllm_ascend import check_export, export_vllm_ascend, import_vllm_ascend

__all__ = [
    "check_export",
    "export_vllm_ascend",
    "import_vllm_ascend",
    "load",
    "read_shards",
    "save",
]
