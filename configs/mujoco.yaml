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
      critic_layer_norm: true
      initial_log_std: -0.7
      value_head: null  # one linear output
  transforms:
    - ScaleRewards
    - {class_path: CriticReplay, init_args: {weight: 0.25}}
    - HoldNoise
  estimator:
    gamma: 0.992
    gae_lambda: 0.83
  value_loss:
    weight: 0.25
  learning_rate: 6e-4
  schedules:
    learning_rate: Linear
    hold_noise/share: {class_path: Exponential, init_args: {end: 0.15}}
  update_epochs: 10
  minibatch_size: 256
  recompute_advantages: true
