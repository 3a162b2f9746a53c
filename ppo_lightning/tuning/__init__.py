"""Searching for settings: trials, and then reruns of the best of them on fresh seeds."""
