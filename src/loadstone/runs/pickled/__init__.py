"""Folders of pickled objects, read as runs without running them."""
