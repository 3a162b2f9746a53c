# A tour of 10 random cities: a Sequence to observe, and a Pick to act with.
model:
  agent:
    class_path: ActorCritic
    init_args:
      shared: true
      activation: relu
      encoders:
        observation: {class_path: SetAttention, init_args: {features: 32}}
  estimator:
    gamma: 1.0
    gae_lambda: 0.8
  entropy:
    weight: 0.01
  learning_rate: 2e-3
  schedules:
    learning_rate: Linear
  update_epochs: 2
  minibatch_size: 512
data:
  env_id: ppo_lightning.envs.Tour
  num_envs: 256
  rollout_steps: 16
  total_steps: 800_000
