"""Named datasets: where their files come from, their one ingest, and their batches."""
