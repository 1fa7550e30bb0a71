"""Fused operations: one reference definition each in torch, and optimized CPU and CUDA kernels."""
