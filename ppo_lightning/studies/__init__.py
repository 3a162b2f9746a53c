"""Studies: variants x environments x seeds, each an ordinary run in a folder of its own."""
