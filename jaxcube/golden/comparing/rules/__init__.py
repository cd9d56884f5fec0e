"""When an output passes."""
