# A first try at any task with vector observations, whatever the scale of them and of its rewards.
# Choose the task with --data.env_id.
data:
  env_id: CartPole-v1
  num_envs: 16
  rollout_steps: 128
  total_steps: 500_000
model:
  agent:
    continuous_head: coloured
    initial_log_std: 0.5  # or a cost on actions may silence them before a distant goal is found
    value_head: NormalizedValue
  transforms:
    - ScaleRewards
    # Or the policy may learn to stay safe before it has seen a distant goal.
    - class_path: RND
      init_args: {features: 32}
  estimator:
    gamma: 0.99
    gae_lambda: 0.95
  entropy:
    weight: 0.005
  learning_rate: 1e-3
  schedules:
    learning_rate: Linear
    novelty/weight:
      class_path: Linear
      init_args: {until: 0.3}
  update_epochs: 10
  minibatch_size: 256
