"""Learned embeddings and their file format."""
