"""Latency benchmarks against other implementations, and accuracy on labeled directories."""
