"""Image generators behind one interface: diffusers here, and ComfyUI in `comfy`."""
