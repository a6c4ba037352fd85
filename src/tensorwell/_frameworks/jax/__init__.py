"""What `tensorwell.jax` is built from."""
