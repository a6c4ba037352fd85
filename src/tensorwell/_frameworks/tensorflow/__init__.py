"""What `tensorwell.tensorflow` is built from."""
