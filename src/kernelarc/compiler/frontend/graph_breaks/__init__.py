"""A reference that does not trace whole is split at its graph breaks, and each part is traced."""
