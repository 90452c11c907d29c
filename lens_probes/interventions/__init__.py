"""Things done to a model: head edits, knockout, pruning, and hooks of your own."""
