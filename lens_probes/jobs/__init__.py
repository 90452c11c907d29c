"""Cut work into pieces, keep them in a cache, and hand them to workers."""
