"""Read and write tables, in batches. Nothing here depends on spells."""
