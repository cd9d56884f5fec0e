"""The cases of jaxcube's own ops."""

# Each is the function of that name in the module of that name, as `_flat_quant.flat_quant` is.
BUILT_IN = ("flat-quant", "w4a8", "matmul", "quantize", "quant-matmul", "philox", "clamp")
