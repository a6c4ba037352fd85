"""The log, its checkpoints, and transactions."""
