"""Ablate attention heads, read every layer, and compare with pruned weights."""

import lazy_loader

from lens_probes._version import __version__ as __version__

# The public names are listed once, in __init__.pyi. Each is imported on first use, so that
# importing the package, or asking the command for --help, does not load PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("__version__")
