"""Heads, backbones and the network that joins them. Knows nothing of data sets."""
