"""Reading, converting and writing images."""
