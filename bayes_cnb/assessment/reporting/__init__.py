"""Self-contained HTML pages: a report on a model, and a forecast for one person."""
