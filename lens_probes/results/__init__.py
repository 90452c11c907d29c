"""Rows, intervals, saving, figures and the report. Nothing here sees a model."""
