"""Reads embeddings and pairs."""
