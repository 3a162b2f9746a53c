"""What is kept on disk: configs, checkpoints, tables, and their names."""
