"""The public functions. They call the same pipelines as the nodes.

Each function validates its arguments before it imports torch or loads a model. Models load once per process.
"""
