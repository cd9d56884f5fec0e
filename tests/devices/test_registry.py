import dataclasses
import textwrap
import threading

import jax
import numpy as np
import pytest

import jaxcube
from jaxcube.devices import Ascend, PlatformInfo, Xla, backends, resolve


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


def test_another_package_adds_a_device(tmp_path, monkeypatch):
    source = """
        from jaxcube.devices import Device, UnsupportedError

        class Picky(Device):
            def accept_philox(self, stream):
                raise UnsupportedError("Picky has no philox")
    """
    (tmp_path / "picky.py").write_text(textwrap.dedent(source))
    info = tmp_path / "picky-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: picky\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jaxcube.devices]\npicky = picky:Picky\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert backends()["picky"] == "From picky:Picky."
    assert jaxcube.clamp(np.int8([9]), 0, 5, device="picky").tolist() == [5]
    with pytest.raises(ValueError, match="Picky has no philox"):
        jaxcube.philox(0, 0, 4, device="picky")
