"""A Brownian bridge in closed form, whose potential at each later snapshot is a mixture of Gaussians."""
