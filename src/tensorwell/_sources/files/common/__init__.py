"""What every format builds on: `FileSource`, the caller's request, and joining files."""
