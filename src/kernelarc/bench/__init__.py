"""The figures that `kernelarc bench` measures."""
