"""Reading, checking, batching and augmenting images. Knows nothing of models."""
