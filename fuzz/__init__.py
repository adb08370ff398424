"""Fuzzing of the pickle machine, the containers and their headers."""
