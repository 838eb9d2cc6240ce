"""Predictions from a fitted model: probabilities, intervals, attributions and caseloads."""
