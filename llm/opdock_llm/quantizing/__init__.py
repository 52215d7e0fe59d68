"""`opdock quantize`: writing a model as a GGUF file, with its matrices in smaller types."""
