"""The calls that run a model on images."""
