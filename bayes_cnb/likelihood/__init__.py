"""The time grid, the baseline hazard, the censored likelihood and the predictions built on them."""
