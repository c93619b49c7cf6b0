"""BERT-family models from the Hub, run by ONNX Runtime with no torch. They need the extra."""
