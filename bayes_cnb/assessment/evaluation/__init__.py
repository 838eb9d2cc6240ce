"""Evaluation against observed outcomes: accuracy, calibration, capacity, groups and drift."""
