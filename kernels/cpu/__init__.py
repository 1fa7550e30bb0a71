"""The operations in Numba, on channels-last FP32."""
