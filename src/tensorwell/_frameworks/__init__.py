"""What the PyTorch, TensorFlow and JAX modules are built from."""
