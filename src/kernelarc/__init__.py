"""KernelArc makes GPU code faster by itself. The public surface is the `kernelarc` command."""

__version__ = "0.1.0"
