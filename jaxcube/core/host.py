"""Users' values as NumPy arrays, without loading JAX."""

import sys
from typing import Any

import ml_dtypes
import numpy as np


def to_numpy(value: Any, name: str = "an array") -> np.ndarray:
    """`value` as a plain NumPy array in this machine's byte order, with no needless copy.

    It may be a torch tensor on any device, with a gradient, or of a type such as bfloat16.
    """
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _from_torch(torch, value.detach())
    if type(value) is not np.ndarray and hasattr(value, "mask") and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked values, which would be used: drop or fill them first")
    array = np.asarray(value)
    # A warm `jit` would misread the other byte order.
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_torch(torch: Any, tensor: Any) -> np.ndarray:
    """Torch cannot hand NumPy the types that ml_dtypes adds, so those travel as bits."""
    if (dtype := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)) is None:
        return tensor.numpy(force=True)
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.numpy(force=True).view(dtype)
