"""Internals of NumpyBackend: quantization, tiled matrix products and top-k selection."""
