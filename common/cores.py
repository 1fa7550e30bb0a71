"""The number of threads to use for computation."""


def count_usable_cores() -> int:
    """torch's thread count (`OMP_NUM_THREADS`), within the CPU affinity and the cgroup's quota."""
    import joblib
    import torch

    return min(torch.get_num_threads(), int(joblib.cpu_count()))
