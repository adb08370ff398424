"""Containers, weights, scanning and conversion."""
