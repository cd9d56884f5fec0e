"""Turning a case into a folder of inputs and goldens."""
