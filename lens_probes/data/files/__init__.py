"""From a file or a DataFrame to a `Table`: rows of named cells. Start at `reading`."""
