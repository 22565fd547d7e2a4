"""Cross-entropy, with the projection that makes its logits."""
