# Six jobs on six machines: a Graph to observe, and a masked Pick to act with.
model:
  agent:
    class_path: ActorCritic
    init_args:
      shared: true
      activation: relu
      encoders:
        observation: {class_path: MessagePassing, init_args: {features: 32, layers: 2}}
  estimator:
    gamma: 1.0
    gae_lambda: 0.8
  entropy:
    weight: 0.01
  learning_rate: 2e-3
  schedules:
    learning_rate: Linear
  update_epochs: 2
  minibatch_size: 256
data:
  env_id: ppo_lightning.envs.JobShop
  num_envs: 128
  rollout_steps: 16
  total_steps: 100_000
