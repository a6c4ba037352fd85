"""Which segment holds which cells. Pure arithmetic."""
