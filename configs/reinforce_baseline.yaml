# REINFORCE with a baseline: the reward-to-go, less a learnt value of the state.
data:
  env_id: CartPole-v1
  num_envs: 2
  rollout_steps: 1000
  total_steps: 300_000
model:
  agent:
    value_head: null  # one linear output
  transforms: [ScaleRewards]  # so that the critic can reach the returns in few steps
  estimator: MonteCarlo
  policy_loss: UnclippedLoss
  normalize_advantages: false
  learning_rate: 5e-3
  schedules:
    learning_rate: Linear
  update_epochs: 1
  minibatch_size: 2000
