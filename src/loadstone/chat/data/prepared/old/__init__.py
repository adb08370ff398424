"""Readers of what earlier versions of the format hold in another way."""
