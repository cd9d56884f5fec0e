"""Exact rounding and division, int4 and FP4 packing, cube layouts, errors."""
