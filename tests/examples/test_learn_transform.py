import runpy

import jax

from jaxcube import learn


def test_the_learned_transform_beats_the_rotation_it_starts_from(capsys):
    with jax.numpy_dtype_promotion("standard"):  # which optax needs
        names = runpy.run_module("examples.learn_transform")
    report = learn.report(names["layer"], names["held_out"], names["w"])
    assert report.layer.pooled > report.hadamard.pooled + 4
    assert capsys.readouterr().out == f"{report}\n"
