"""Saving what users' components keep in plain attributes, with no code of theirs.

``kinds`` takes each type of value apart and puts it together again. ``trees`` does so to any depth,
and finds what has changed. ``attributes`` picks the objects and the attributes that this is for,
and ``owners`` tells the user's from a library's.
"""
