"""What `tensorwell.torch` is built from."""
