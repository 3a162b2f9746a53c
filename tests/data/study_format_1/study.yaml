envs: [CartPole-v1]
seeds: [0]
variants:
  small:
    data: {num_envs: 2, rollout_steps: 32, total_steps: 128}
    model: {update_epochs: 1, agent: {hidden_sizes: [4]}}
