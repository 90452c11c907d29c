"""Examples, named tasks, file reading, tokens and spans."""
