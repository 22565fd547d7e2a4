"""What runs in a candidate's process. The judge trusts nothing that comes from there."""
