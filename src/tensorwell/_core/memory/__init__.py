"""Memory that a loader holds within its budget."""
