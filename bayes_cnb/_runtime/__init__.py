"""Process-level services for every layer: errors, threads, compilation and atomic output."""
