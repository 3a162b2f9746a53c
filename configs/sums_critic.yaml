# The sums task by PPO with a critic, on as many tokens: --config sums --config sums_critic
data:
  drop_equal_groups: false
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
