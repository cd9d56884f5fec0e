import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_the_manuals_recipe_trains_every_array_of_a_twin(layer, linear):
    manual = (Path(__file__).parents[2] / "docs/learning.md").read_text(encoding="utf-8")
    [recipe] = re.findall(r"^```py\n(.*?)^```", manual, re.M | re.S)
    names = {"jax": jax, "jnp": jnp, "optax": optax, "layer": layer, **vars(linear)}
    with jax.numpy_dtype_promotion("standard"):  # which optax needs
        exec(recipe, names)
    before, after = map(jax.tree.leaves, (layer.twin(), nnx.as_pure(names["model"].twin)))
    assert [np.any(a != b) for a, b in zip(before, after, strict=True)] == [True] * 7
