"""Devices by name, those of other packages included, and the ambient default."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from importlib import metadata

import jax

from jaxcube.devices._ascend import Ascend
from jaxcube.devices._base import Device
from jaxcube.devices._hopper import Hopper
from jaxcube.devices._xla import Xla

_ENTRY_POINT_GROUP = "jaxcube.devices"
_BUILT_IN: dict[str, Callable[[], Device]] = {"xla": Xla, "hopper": Hopper}
_ANY_CHIP = "ascend<chip>"

# A user context is part of the key of every jit cache; a plain global would be traced in once.
_default = jax.make_user_context(Xla())


def backends() -> dict[str, str]:
    """What each name that `device=` takes stands for.

    This loads the devices of other packages. One that cannot be used is listed with the reason.
    """
    described = {name: _summary(kind) for name, kind in (_BUILT_IN | {_ANY_CHIP: Ascend}).items()}
    for name, sources in _plug_ins().items():
        if _built_in(name):
            described[f"{name} (plug-in)"] = f"Not usable: {sources[0]} has a built-in name"
            continue
        try:
            described[name] = f"From {sources[0]}. {_summary(_load(name, sources))}".strip()
        except ValueError as error:
            described[name] = f"Not usable: {error}"
    return described


def resolve(device: Device | str | None) -> Device:
    """The device that a `device=` argument means."""
    if device is None:
        return _default.value
    if isinstance(device, str):
        return _named(device)
    return _checked(device)


@contextlib.contextmanager
def default_device(device: Device | str) -> Iterator[Device]:
    """Within the block, and in this thread, ops that are given no `device=` run on `device`."""
    resolved = resolve(device)
    with _default(resolved):
        yield resolved


def _checked(device: object) -> Device:
    if not isinstance(device, Device):
        raise TypeError(f"device must be a Device or a name such as 'ascend910b2', got {device!r}")
    # Such devices would all be equal, and jit would run the first one's code for every other.
    if "__eq__" not in vars(type(device)) and vars(device).keys() - device.__dataclass_fields__:
        raise TypeError(
            f"{type(device).__name__} has attributes that are not fields: "
            "make it a dataclasses.dataclass(frozen=True)"
        )
    return device


@functools.cache
def _named(spelling: str) -> Device:
    name = spelling.strip().lower()
    if device := _built_in(name):
        return device
    plug_ins = _plug_ins()
    if name in plug_ins:
        return _load(name, plug_ins[name])
    if name.startswith("ascend") or name[:1].isdigit():
        return Ascend(name)  # which refuses it, and lists the chips
    names = dict.fromkeys([*_BUILT_IN, _ANY_CHIP, *plug_ins])
    raise ValueError(f"unknown device {name!r}: say one of {', '.join(names)}")


def _built_in(name: str) -> Device | None:
    """No installed package can change what these names mean."""
    with contextlib.suppress(ValueError):
        return _BUILT_IN[name]() if name in _BUILT_IN else Ascend(name)
    return None


def _plug_ins() -> dict[str, list[str]]:
    """Each name that an installed package offers, and every "module:object" that has that name."""
    entries = metadata.entry_points(group=_ENTRY_POINT_GROUP)
    offers: dict[str, list[str]] = {}
    for name, source in sorted({(entry.name.lower(), entry.value) for entry in entries}):
        offers.setdefault(name, []).append(source)
    return offers


def _load(name: str, sources: list[str]) -> Device:
    if len(sources) > 1:
        both = " and ".join(sources)
        raise ValueError(f"the device {name!r} is both {both}: uninstall one, or pass an instance")
    try:
        loaded = metadata.EntryPoint(name, sources[0], _ENTRY_POINT_GROUP).load()
        device = loaded() if callable(loaded) else loaded
        if not isinstance(device, Device):
            raise TypeError(f"it gave {device!r}, which is no Device")
        return _checked(device)
    except Exception as error:  # another package's code can raise anything
        reason = f"{type(error).__name__}: {error}"
        raise ValueError(f"the device {name!r} ({sources[0]}) failed to load: {reason}") from error


def _summary(device: object) -> str:
    return (device.__doc__ or "").strip().partition("\n")[0]
