"""The transactional database. It knows no outside format, and has no handles."""
