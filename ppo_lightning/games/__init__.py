"""Games with many agents. Each row of a rollout is one agent in one game."""
