"""Short compositions of readouts."""
