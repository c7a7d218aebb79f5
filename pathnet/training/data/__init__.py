"""Training data, as a stream of checked batches."""
