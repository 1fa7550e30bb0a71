"""The operations in Triton and cuDNN, on channels-last FP16 or FP32."""
