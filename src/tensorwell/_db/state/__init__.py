"""The database as values: snapshots, and the operations that lead from one to the next."""
