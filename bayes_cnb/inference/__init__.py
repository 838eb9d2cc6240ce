"""Optimisation, Fisher information, the Laplace approximation and NUTS."""
