seeds: [0, 1]
variants:
  small:
    data: {num_envs: 2, rollout_steps: 16, total_steps: 128}
    model: {agent: {hidden_sizes: [4]}, update_epochs: 2, minibatch_size: 16}
