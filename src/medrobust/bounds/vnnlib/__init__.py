"""VNN-LIB properties of ONNX networks."""
