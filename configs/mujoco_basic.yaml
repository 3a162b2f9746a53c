# Plain PPO for MuJoCo: no replay for the critic, and noise whose size is learned. Unlike mujoco, it
# combines with memory, and suits a warm start.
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
      initial_log_std: -0.7
      value_head: null  # one linear output
  transforms: [ScaleRewards]
  estimator:
    gae_lambda: 0.92
  value_loss:
    weight: 0.25
  learning_rate: 6e-4
  schedules:
    learning_rate: Linear
  update_epochs: 10
  minibatch_size: 256
  recompute_advantages: true
