"""Creating, removing and moving tensors, workspaces and dimensions."""
