"""The Lightning modules, and the plain objects that they hold."""
