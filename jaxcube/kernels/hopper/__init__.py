"""The fused FlatQuant kernel for the H100 and H200."""
