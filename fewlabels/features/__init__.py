"""From images to features: encoders and their weights, the cache, whitening and the neighbour graph."""
