"""The latency benchmark of `hfi-bench`."""
