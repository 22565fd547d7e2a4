"""KernelArc inside other libraries. Each is an optional dependency, which only its own folder imports."""
