"""The errors that a device raises. Both are ValueErrors, like every other kind of bad input."""


class UnsupportedError(ValueError):
    """The call is well formed, but this device lacks the op, the dtype or the size."""


class BufferOverflowError(ValueError):
    """A schedule holds more bytes in an on-chip buffer than the chip has."""

    def __init__(self, buffer: str, needed: int, available: int, detail: str = "") -> None:
        super().__init__(buffer, needed, available, detail)
        self.buffer, self.needed, self.available, self.detail = buffer, needed, available, detail

    def __str__(self) -> str:
        message = f"{self.buffer} overflows: {self.needed} bytes needed, {self.available} available"
        return f"{message} ({self.detail})" if self.detail else message
