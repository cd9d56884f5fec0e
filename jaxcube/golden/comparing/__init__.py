"""Judging a kernel's results against the goldens. Nothing here loads JAX."""
