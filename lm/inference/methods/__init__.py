"""The methods that `evaluate` can add to the network: a cache, dynamic evaluation and an n-gram."""
