"""Export a fitted model for scoring without Python: as SQL, or as a table of weights."""
