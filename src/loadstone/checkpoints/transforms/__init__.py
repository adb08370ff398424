"""Functions from lazy weights to lazy weights: keys, layouts, ties, dtypes, merging and averaging."""
