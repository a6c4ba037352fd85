"""A folder for each of PyTorch, TensorFlow and JAX, beside what they share."""
