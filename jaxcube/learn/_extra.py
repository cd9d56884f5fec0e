"""The packages that only `jaxcube.learn` needs."""

try:
    import optax
    import safetensors.numpy
except ImportError as error:
    raise ImportError(
        f"jaxcube.learn needs optax and safetensors ({error}): pip install 'jaxcube[learn]'"
    ) from error

__all__ = ["optax", "safetensors"]
