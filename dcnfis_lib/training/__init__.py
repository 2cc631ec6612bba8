"""The one training loop, and what it is told. Knows nothing of explanations."""
