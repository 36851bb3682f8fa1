"""One U-Net for 2D and 3D, device selection, serialization and ONNX export."""
