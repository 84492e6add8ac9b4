"""Training scripts for the shipped weights. They run from a checkout, and are not installed."""
