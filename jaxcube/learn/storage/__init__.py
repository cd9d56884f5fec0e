"""Quantized layers on disk: jaxcube's own checkpoint, and the layout that vllm-ascend loads."""

from jaxcube.learn.storage._checkpoint import load, save
from jaxcube.learn.storage._tensors import (
    Shards,
    find_shards,
    naming_failure,
    read_object,
    read_shards,
    read_tensors,
    write_tensors,
)
from jaxcube.learn.storage._vllm_ascend import (
    DESCRIPTION,
    METADATA,
    check_export,
    description,
    export_vllm_ascend,
    from_tensors,
    import_vllm_ascend,
    open_export,
    to_tensors,
)
from jaxcube.learn.storage._vllm_rules import PARTS, width_obstacle

__all__ = [
    "DESCRIPTION",
    "METADATA",
    "PARTS",
    "Shards",
    "check_export",
    "description",
    "export_vllm_ascend",
    "find_shards",
    "from_tensors",
    "import_vllm_ascend",
    "load",
    "naming_failure",
    "open_export",
    "read_object",
    "read_shards",
    "read_tensors",
    "save",
    "to_tensors",
    "width_obstacle",
    "write_tensors",
]
