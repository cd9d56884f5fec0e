# For a machine with a GPU. Both targets use $(PYTHON) as it is, and need no network.
PYTHON ?= python3

.PHONY: test-gpu bench-gpu

# Most of the time goes in compiling, so several processes share the card.
test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
test-gpu:
	@$(PYTHON) -c 'import jax, sys; sys.exit(0 if jax.default_backend() == "gpu" else "JAX sees no GPU")'
	@$(PYTHON) -c 'import jaxcube; print(jaxcube.devices.Hopper().flat_quant_path((64, 64)).reason)'
	$(PYTHON) -m pytest -n 8 -rs tests/devices/test_hopper.py tests/ops tests/core

bench-gpu:
	$(PYTHON) -m benchmarks.gpu
