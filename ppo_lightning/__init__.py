"""PPO and GAE as modular PyTorch Lightning components."""

import lazy_loader

# The names are listed in __init__.pyi. Importing them on first use keeps torch out of the
# commands that only read a run's files.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
