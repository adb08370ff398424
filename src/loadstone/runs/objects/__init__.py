"""The caller's models, optimizers and other objects: taking their states, holding a save against them,
and loading it into all of them or none. Nothing here knows about files."""
