"""Readers of earlier versions of a save. Each gives an object's index as today's version has it."""
