# ppo-lightning fit --config rnd.yaml
# The only reward comes for finding a key, opening a door with it, and picking up a ball behind it.
data:
  env_id: minigrid:MiniGrid-KeyCorridorS3R3-v0
  wrappers: [rnd.GridOnly]
  num_envs: 16
  rollout_steps: 128
  total_steps: 500_000
model:
  agent:
    normalize_observations: false
  transforms: [RND]
  entropy:
    weight: 0.01
  learning_rate: 1e-3
  update_epochs: 4
  minibatch_size: 256
