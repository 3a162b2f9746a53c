# One set of settings for all MuJoCo tasks. Choose another with --data.env_id.
data:
  env_id: HalfCheetah-v5
  num_envs: 16
  rollout_steps: 128
  total_steps: 1_000_000
model:
  agent:
    initial_log_std: -0.5
  transforms: [ScaleRewards]
  value_loss:
    weight: 0.25
  learning_rate: 1e-3
  schedules:
    learning_rate: Linear
  update_epochs: 10
  minibatch_size: 256
  recompute_advantages: true
