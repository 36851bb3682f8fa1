"""Model bundles and their ONNX metadata."""
