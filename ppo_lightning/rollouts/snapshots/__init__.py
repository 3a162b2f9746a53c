"""Saving live Gymnasium environments, to be loaded into newly made ones.

Pickling is not enough. MuJoCo and Atari environments pickle as their constructor's arguments, and
any copy is cut off from what it shared with the rest of the program. So the objects that an
environment has had since it was made are named in the stream (``parts``), and their contents
are written into the new environment's objects of the same names (``contents``). All else is
pickled but for its ``secrets``, read back with no code run (``restricted``), and tested by a
``trial``.
"""
