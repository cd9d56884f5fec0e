"""The operators of Ascend NPUs as pure jitted JAX functions."""
