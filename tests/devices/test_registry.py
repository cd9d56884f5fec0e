import dataclasses
import inspect
import json
import re
import threading
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxcube
from jaxcube.cli import app
from jaxcube.devices import Ascend, Device, PlatformInfo, Xla, backends, resolve

PAGE = (Path(__file__).parents[2] / "docs/devices.md").read_text(encoding="utf-8")


def test_devices_are_frozen_values():
    assert resolve(" Ascend910B2 ") == resolve("910b2") == Ascend(PlatformInfo.named("910B2"))
    assert len({Xla(), resolve("XLA"), resolve(None), Xla(like=Ascend()), Ascend("950")}) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        Xla().like = Ascend()
    with pytest.raises(TypeError, match="like must be a device"):
        Xla(like="910B2")


def test_the_default_is_part_of_the_callers_jit_key():
    x, one, eye = np.float16([[60000, 0]]), np.float16([[2]]), np.eye(2, dtype=np.float16)
    overflows = jax.jit(lambda x: jax.numpy.isinf(jaxcube.flat_quant(x, one, eye).scale))
    assert not overflows(x)
    with jaxcube.default_device("ascend910b2"):
        assert overflows(x)
    assert not overflows(x)


def test_the_default_stays_in_its_thread():
    seen = []
    with jaxcube.default_device("950"):
        thread = threading.Thread(target=lambda: seen.append(resolve(None)))
        thread.start()
        thread.join()
        assert (resolve(None), seen) == (Ascend("950"), [Xla()])


def test_a_device_whose_state_jit_cannot_see_is_refused():
    class Forgetful(Device):
        def __init__(self, width):
            self.width = width

    with pytest.raises(TypeError, match=r"Forgetful .* dataclasses\.dataclass"):
        jaxcube.clamp(np.int8([9]), 0, 5, device=Forgetful(1))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves what pip would: a module, and its entry points."""

    def install(module, source, entry_points):
        (tmp_path / f"{module}.py").write_text(source)
        (info := tmp_path / f"{module}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        lines = [f"{name} = {value}" for name, value in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[jaxcube.devices]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_the_manuals_package_adds_a_device(install):
    blocks = re.findall(r"^```\w+\n(.*?)^```", PAGE, re.M | re.S)
    source, project = (next(b for b in blocks if text in b) for text in ("(Device)", "[project]"))
    groups = tomllib.loads(project)["project"]["entry-points"]
    install("my_package", source, groups["jaxcube.devices"])
    assert backends()["narrow"].startswith("From my_package:Narrow. A board with")
    relu = jax.jit(lambda x: jaxcube.clamp(x, 0, device="Narrow"))
    assert relu(np.int8([-9, 9])).tolist() == [0, 9]
    x, p1, p2 = (np.ones(shape, "float16") for shape in ((1, 2, 130), (2, 2), (130, 130)))
    with pytest.raises(ValueError, match="Narrow takes N up to 128"):
        jaxcube.flat_quant(x, p1, p2, device="narrow")


def test_the_manual_lists_every_method():
    for name, method in inspect.getmembers(Device, inspect.isfunction):
        if not name.startswith("_"):
            _, *parameters = inspect.signature(method).parameters
            assert f"`{name}({', '.join(parameters)})`" in PAGE


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("driverless", r"driverless:Board\) failed to load: ModuleNotFoundError.*absent_driver"),
        ("number", "it gave 3.14.*, which is no Device"),
        ("twin", "both driverless:Board and spare:Device"),
    ],
)
def test_a_faulty_plug_in_is_named_and_harms_no_other(install, name, fault):
    board, spare = "driverless:Board", "spare:Device"
    install("driverless", "import absent_driver", {"driverless": board, "twin": board})
    offers = {"Twin": spare, "number": "math:pi", "ascend-spare": spare}
    install("spare", "from jaxcube.devices import Device", offers)
    with pytest.raises(ValueError, match=fault):
        resolve(name)
    assert re.match(f"Not usable: .*{fault}", backends()[name])
    assert resolve("ascend-spare") == Device()


def test_a_plug_in_that_prints_leaves_the_json_whole(install):
    install("loud", "from jaxcube.devices import Device; print('ready')", {"loud": "loud:Device"})
    assert "loud" in json.loads(CliRunner().invoke(app, ["devices", "--json"]).stdout)["backends"]


def test_no_plug_in_takes_a_built_in_name(install):
    offers = dict.fromkeys(["hopper", "ascend910_9362"], "usurper:Device")
    install("usurper", "from jaxcube.devices import Device", offers)
    assert resolve("ascend910_9362") == Ascend("910_9362")
    assert "usurper" not in backends()["hopper"]
    assert backends()["hopper (plug-in)"].startswith("Not usable: usurper:Device")


@pytest.mark.parametrize(
    ("device", "message"),
    [("tpu", "say one of xla, hopper"), ("910b", "ambiguous"), (Xla, "must be a Device")],
)
def test_what_is_no_device(device, message):
    with pytest.raises((ValueError, TypeError), match=message):
        resolve(device)
