"""How an op is declared: its options, and for a user's function its inputs and outputs."""
