"""Encode a table's columns as discrete levels, and aggregate its rows into weighted cells."""
