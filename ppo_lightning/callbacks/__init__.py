"""Callbacks: those that make a run folder, and those that every algorithm gives its Trainer."""

import lazy_loader

# Lazily, so that a plain Trainer does not import what only a run folder needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
