import re

import huggingface_hub
import numpy as np
import pytest
import typer
from safetensors.numpy import save_file

from examples import demo


def errors(output):
    return [float(share) for share in re.findall(r"([\d.]+)%", output)]


def test_with_no_network_it_says_so_and_uses_built_in_data(monkeypatch, capsys):
    def offline(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    demo.main()
    output = capsys.readouterr().out
    identity, identity_on_chip, hadamard, hadamard_on_chip = errors(output)
    assert "built-in data" in output and "L0C" in output
    assert identity == identity_on_chip > 2 * hadamard == 2 * hadamard_on_chip


def test_it_picks_the_matrix_with_outliers_from_a_users_file(tmp_path, capsys):
    smooth, spiky = np.random.default_rng(0).normal(size=(2, 8, 64)).astype(np.float16)
    spiky[:, 3] = 50
    save_file({"smooth": smooth, "spiky": spiky, "bias": smooth[0]}, tmp_path / "w.safetensors")
    demo.main(tmp_path / "w.safetensors")
    assert capsys.readouterr().out.startswith("spiky\n8 rows of 8 x 8 in float16")
    with pytest.raises(typer.Exit):
        demo.main(tmp_path / "w.safetensors", tensor="bias")
    assert "no float matrix called bias" in capsys.readouterr().err
