"""Prompt parsing and rewriting: the counts and nouns that a text requests."""
