"""Magnitude, Wanda and SparseGPT pruning."""
