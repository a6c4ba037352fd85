"""The checked bytes of streams, whether mapped, compressed or remote."""
