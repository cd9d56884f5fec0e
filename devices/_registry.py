"""Devices by name, and the ambient default."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from importlib import metadata

import jax

from jaxcube.devices._ascend import Ascend
from jaxcube.devices._base import Device
from jaxcube.devices._hopper import Hopper
from jaxcube.devices._xla import Xla

ENTRY_POINT_GROUP = "jaxcube.devices"
_BUILT_IN: dict[str, Callable[[], Device]] = {"xla": Xla, "hopper": Hopper}

# A user context is part of the key of every jit cache; a plain global would be traced in once.
_default = jax.make_user_context(Xla())


def backends() -> dict[str, str]:
    """What each name that `device=` takes stands for, those of other packages included."""
    described = {name: str(make.__doc__).splitlines()[0] for name, make in _BUILT_IN.items()}
    described["ascend<chip>"] = str(Ascend.__doc__).splitlines()[0]
    return described | {name: f"From {entry.value}" for name, entry in _entry_points().items()}


def resolve(device: Device | str | None) -> Device:
    """The device that a `device=` argument means."""
    if device is None:
        return _default.value
    if isinstance(device, Device):
        return device
    if isinstance(device, str):
        return _named(device.strip().lower())
    raise TypeError(f"device must be a Device or a name such as 'ascend910b2', got {device!r}")


@contextlib.contextmanager
def default_device(device: Device | str) -> Iterator[Device]:
    """Within the block, and in this thread, ops that are given no `device=` run on `device`."""
    resolved = resolve(device)
    with _default(resolved):
        yield resolved


def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name.lower(): entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}


@functools.cache
def _named(name: str) -> Device:
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    if entry := _entry_points().get(name):
        loaded = entry.load()
        device = loaded() if callable(loaded) else loaded
        if not isinstance(device, Device):
            raise TypeError(f"the entry point {entry.value} gave {device!r}, which is no Device")
        return device
    if name.startswith("ascend") or name[:1].isdigit():
        return Ascend(name)
    raise ValueError(f"unknown device {name!r}: say one of {', '.join(backends())}")
