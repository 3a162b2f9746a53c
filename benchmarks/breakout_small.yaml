# Laid over atari and atari_envpool: a smaller network and larger steps, to learn on one CPU core.
seed_everything: 1
threads: 1
trainer: {max_epochs: 300}
data: {total_steps: 500_000, num_workers: 1}
model:
  agent:
    encoders:
      observation:
        class_path: CNN
        init_args: {features: 256, layers: [[16, 8, 4], [32, 4, 2]]}
  learning_rate: 1e-3
  policy_loss: {epsilon: 0.2}
  value_loss: {weight: 0.5}
