"""Why an output fails, and where."""
