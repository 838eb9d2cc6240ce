"""The flat, Dirichlet, smooth and power priors, each with its fitting algorithm."""
