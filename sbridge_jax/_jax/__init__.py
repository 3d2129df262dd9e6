"""JAX's transformations, control flow and devices, made to suit the solver."""
