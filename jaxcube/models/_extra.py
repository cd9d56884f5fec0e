"""The packages that only `jaxcube.models` needs."""

import importlib.util

_NEEDED = "huggingface_hub", "jinja2", "optax", "safetensors", "transformers"

if _missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
    raise ImportError(f"jaxcube.models needs {', '.join(_missing)}: pip install 'jaxcube[models]'")
