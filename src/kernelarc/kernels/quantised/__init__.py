"""Products of FP8 and FP4 operands, and the passes that quantise and dequantise those."""
