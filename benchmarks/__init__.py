"""Ours beside what a competent user would write, in one run: `make bench`."""
