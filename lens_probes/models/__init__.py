"""The only code that knows TransformerLens versions, hook names and weight layouts."""
