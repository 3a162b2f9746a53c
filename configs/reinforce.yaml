# REINFORCE: every step is weighted by its episode's whole return, with no critic.
# One gradient step for each rollout, where the ratio is 1 and UnclippedLoss is the policy gradient.
data:
  env_id: CartPole-v1
  num_envs: 2
  rollout_steps: 1000  # twice the longest episode: one that outlives the rollout is left out
  total_steps: 300_000
model:
  estimator:
    class_path: MonteCarlo
    init_args: {baseline: false, reward_to_go: false}
  policy_loss: UnclippedLoss
  value_loss: null
  normalize_advantages: false  # subtracting the mean would be a baseline
  learning_rate: 3e-3
  schedules:
    learning_rate: Linear
  update_epochs: 1
  minibatch_size: 2000
