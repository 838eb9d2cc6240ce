"""The scikit-learn estimator, its summary and its file format."""
