# One set of settings for all MuJoCo tasks. Choose another with --data.env_id.
data:
  env_id: HalfCheetah-v5
  num_envs: 16
  rollout_steps: 128
  total_steps: 1_000_000
model:
  agent:
    class_path: DampedActorCritic
    init_args:
      hidden_sizes: [128, 128]
      critic_activation: relu
      observations: 11
      initial_log_std: -0.7
      value_head: null  # one linear output
  transforms: [ScaleRewards]
  estimator:
    gamma: 0.995
    gae_lambda: 0.86
  policy_loss:
    epsilon: 0.3
  value_loss:
    weight: 0.25
  entropy:
    weight: 0.004
  learning_rate: 4e-4
  schedules:
    learning_rate: Linear
    entropy/weight: {class_path: Linear, init_args: {until: 0.7}}
  update_epochs: 10
  minibatch_size: 256
  recompute_advantages: true
