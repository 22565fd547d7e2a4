"""Facts about a device, and searches on it, that only the host needs."""
