"""Servers for tests and benchmarks. Each listens on loopback only."""
