"""Speed and memory, each beside its peer and its floor. Run `python -m benchmarks`."""
