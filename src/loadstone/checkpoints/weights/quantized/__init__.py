"""Quantized weights: which keys belong together, and the real values that they stand for."""
