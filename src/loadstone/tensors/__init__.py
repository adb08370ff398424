"""Dtypes, lazy strided views over byte ranges, and conversion to NumPy and torch."""
