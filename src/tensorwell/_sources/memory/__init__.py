"""Arrays and tables that the caller has already opened, as sources."""
