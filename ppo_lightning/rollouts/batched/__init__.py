"""Collecting from simulators that step all of their copies in one call, on their own device."""
