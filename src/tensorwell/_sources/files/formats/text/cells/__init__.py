"""What a column's cells spell, which type that gives it, and how they convert."""
