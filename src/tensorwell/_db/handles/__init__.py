"""The objects that users hold. They keep no state of the database."""
