"""The backends for ComfyUI. Every module in this package imports it."""
