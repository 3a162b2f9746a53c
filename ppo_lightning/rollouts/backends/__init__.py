"""One file for each way of stepping simulators."""
