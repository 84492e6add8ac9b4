"""Extracts, erases, places and lays out objects, on NumPy images and masks. It runs no model."""

LAYOUTS = ("scattered", "grid", "rows", "ring", "inside the mask")
