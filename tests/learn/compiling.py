import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_compiles():
    """Tiny arrays go through many programs here, so compiling is nearly all of the time."""
    option = "jax_disable_most_optimizations"
    before = jax.config.values[option]
    jax.config.update(option, True)
    yield
    jax.config.update(option, before)
