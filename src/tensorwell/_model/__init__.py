"""What storage and training share: fields, columns, the value rules, filters and sources."""
