# Advantage actor-critic (arXiv 1602.01783), in its synchronous form: one RMSprop step on each
# short rollout, with n-step advantages.
data:
  env_id: CartPole-v1
  num_envs: 16
  rollout_steps: 16
  total_steps: 300_000
model:
  agent:
    value_head: null  # one linear output
  transforms: [ScaleRewards]
  estimator:
    class_path: NStep
    init_args: {n: 16}
  policy_loss: UnclippedLoss
  normalize_advantages: false
  optimizer:
    class_path: torch.optim.RMSprop
    init_args: {eps: 1e-5}
  learning_rate: 1e-3
  schedules:
    learning_rate: Linear
  update_epochs: 1
  minibatch_size: 256
