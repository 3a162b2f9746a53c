# Pendulum-v1: a small task with continuous actions.
data:
  env_id: Pendulum-v1
  num_envs: 8
  rollout_steps: 256
  total_steps: 98_304
model:
  agent:
    value_head: null  # one linear output
  transforms: [ScaleRewards]
  estimator:
    gamma: 0.95
    gae_lambda: 0.9
  learning_rate: 2e-3
  schedules:
    learning_rate: Linear
  update_epochs: 10
  minibatch_size: 128
