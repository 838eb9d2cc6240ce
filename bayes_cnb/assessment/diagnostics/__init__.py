"""Goodness of fit, posterior predictive checks, PSIS-LOO and prior sensitivity."""
