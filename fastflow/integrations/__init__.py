"""scikit-learn, ONNX and ODE solving."""
