"""Finding out by experiment why an environment might not be learned. Start at ``experiments``."""
