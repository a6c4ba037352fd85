"""Ingest on Ray, and the source and sink for Ray Data."""
