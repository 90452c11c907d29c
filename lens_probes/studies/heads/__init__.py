"""Which heads matter: sweeps, searches, their screen, and direct attribution."""
