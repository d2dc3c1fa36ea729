"""Private. A Level Zero driver in Python, for the CPU, impersonated Arc cards and CUDA."""
