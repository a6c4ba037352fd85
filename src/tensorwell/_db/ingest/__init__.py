"""`Workspace.ingest`, built on the handles' own methods."""
