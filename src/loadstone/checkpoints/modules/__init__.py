"""`load_into`: fills a live torch module from a checkpoint, in place."""
