# The sums task by PPO with a critic, in about as much time.
# Lay it over that task: --config sums --config sums_critic
data:
  drop_equal_groups: false
  total_steps: 80_000  # fewer than with groups, since every token is trained on
model:
  agent:
    shared: true
  estimator:
    class_path: GAE
    init_args: {gamma: 1.0, gae_lambda: 0.95}
  policy_loss:
    average_over: tokens
  value_loss:
    class_path: ValueLoss
    init_args: {weight: 0.1}
  normalize_advantages: true
