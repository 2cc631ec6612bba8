"""Medoids, saliency maps and rules in words. Knows nothing of training."""
