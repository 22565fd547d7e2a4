"""LoRA's thin products, with dropout applied in registers."""
