"""The exporters: stages to ONNX graphs, and ONNX graphs to TensorRT plans."""
