"""Other people's models: ONNX files and checkpoints."""
