"""Serve mixture-of-experts GGUF models that are larger than the graphics card."""
