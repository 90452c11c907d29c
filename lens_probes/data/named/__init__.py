"""The tasks that have a name: built in, or published on the Hugging Face hub."""

from lens_probes.data.named.catalogue import BUILT_IN, FOLDER_ONLY, NAMES, PUBLISHED, load_named

__all__ = ["BUILT_IN", "FOLDER_ONLY", "NAMES", "PUBLISHED", "load_named"]
