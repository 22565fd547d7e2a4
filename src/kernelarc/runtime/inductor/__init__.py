"""The ways in which a plan runs Inductor."""
