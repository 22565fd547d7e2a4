"""`model.generate(..., custom_generate=kernelarc.decode)`, for Hugging Face Transformers. See docs/decoding.md."""

from kernelarc.api.integrations.transformers.entry import decode

__all__ = ["decode"]
