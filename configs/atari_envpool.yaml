# Lay this over the atari config: EnvPool does the same preprocessing itself.
data:
  backend: envpool
  env_id: Breakout-v5
  env_kwargs: {episodic_life: true}
  wrappers: []
