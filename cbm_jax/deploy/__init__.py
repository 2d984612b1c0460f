"""A model as one ONNX file, from a photo to its reasons, and the server that runs that file."""
