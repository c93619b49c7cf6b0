"""The embedded model: llama.cpp, and a way of deciding that suits a small model."""
