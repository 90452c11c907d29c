"""Read, check, estimate and run a study file."""
