"""Measure examples under named interventions, and return paired rows."""
