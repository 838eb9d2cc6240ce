"""Standardised contrasts between the levels of a feature, and the plot of marginal results."""
