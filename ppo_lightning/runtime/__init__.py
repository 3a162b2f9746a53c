"""The process and the machine: sharing, randomness, capacity, and our dependencies."""
