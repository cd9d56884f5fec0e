"""The arithmetic of each op for one block, and the loops that walk the blocks."""
