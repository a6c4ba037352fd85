"""What runs in a contender's process, where only its own environment is at hand."""
