"""Rollouts: the only part of the library that knows environments."""
