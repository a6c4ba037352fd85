"""Values and protocols that storage and training share."""
