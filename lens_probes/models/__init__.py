"""One interface, `Network`, over both TransformerLens model classes."""
