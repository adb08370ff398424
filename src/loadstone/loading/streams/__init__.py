"""Data with no index: who reads which shards, in what order, and where each rank stands."""
