"""The arithmetic that every quantizer shares: scales, codes, and rows made of both."""
