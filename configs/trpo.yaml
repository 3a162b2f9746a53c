# Trust region policy optimisation (arXiv 1502.05477), with GAE.
data:
  env_id: CartPole-v1
  num_envs: 8
  rollout_steps: 128
  total_steps: 100_000
model:
  class_path: TRPO
  init_args:
    agent:
      value_head: null  # one linear output
    transforms: [ScaleRewards]
    max_kl: 0.01
    update_epochs: 5
