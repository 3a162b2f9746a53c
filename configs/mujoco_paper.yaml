# The PPO paper's MuJoCo settings (arXiv 1707.06347, Table 3). Observations and rewards are
# normalised, which the paper does not mention and most reproductions do.
data:
  env_id: HalfCheetah-v5
  num_envs: 1
  rollout_steps: 2048
  total_steps: 1_000_000
model:
  agent:
    hidden_sizes: [64, 64]
    activation: tanh
    value_head: null  # one linear output
  transforms: [ScaleRewards]
  estimator:
    gamma: 0.99
    gae_lambda: 0.95
  policy_loss:
    epsilon: 0.2
  learning_rate: 3e-4
  update_epochs: 10
  minibatch_size: 64
