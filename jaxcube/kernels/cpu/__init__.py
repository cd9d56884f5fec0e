"""Other ways to the same results, for the cases that XLA compiles badly for a CPU."""
