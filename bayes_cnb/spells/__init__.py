"""Read spells from a table's rows, validate them, and estimate their marginal survival curve."""
