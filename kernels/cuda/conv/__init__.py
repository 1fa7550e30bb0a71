"""The convolution algorithms, and the autotuner that chooses among them."""
