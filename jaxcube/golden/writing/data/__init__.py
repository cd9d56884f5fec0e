"""Input values that are the same on any machine."""
