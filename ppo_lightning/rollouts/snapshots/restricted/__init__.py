"""Reading a snapshot without calling what it names.

The ``unpickler`` makes each object itself: ``values`` of NumPy, torch and the standard library,
instances without their constructors, and ``functions`` around code that the program already has.
What is ``allowed`` beyond plain values depends on the new environments, and never on the file.
"""
