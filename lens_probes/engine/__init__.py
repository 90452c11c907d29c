"""The one loop that runs a model: batching, prefix sharing and block replay."""
