"""The smooth prior: basis expansions over time and levels, with empirical Bayes variances."""
