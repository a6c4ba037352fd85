"""Compaction, garbage collection and verification."""
