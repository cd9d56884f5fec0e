"""The public functions: validate once, resolve the device, call it."""
