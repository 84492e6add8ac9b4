"""The ComfyUI nodes. Each declares a schema, validates its inputs, calls one pipeline and wraps the result."""
