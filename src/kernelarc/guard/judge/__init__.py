"""The judge of one device, and the steps by which it evaluates a candidate."""
