"""Our own versions of well-known names. Each checks its arguments and builds a plain value."""

from loadstone.pickles.builders import arrays, dill, standard, torch_tensors

BUILDERS = {**standard.BUILDERS, **arrays.BUILDERS, **torch_tensors.BUILDERS, **dill.BUILDERS}
