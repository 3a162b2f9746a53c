# Table 1 of the PPO paper (arXiv 1707.06347): 11 objectives x 7 tasks x 3 seeds, 1M steps each.
base: mujoco_paper
envs:
  - HalfCheetah-v5
  - Hopper-v5
  - InvertedDoublePendulum-v5
  - InvertedPendulum-v5
  - Reacher-v5
  - Swimmer-v5
  - Walker2d-v5
seeds: [0, 1, 2]
variants:
  clip:
    grid: {model.policy_loss.epsilon: [0.2, 0.1, 0.3]}
  adaptive:
    model: {policy_loss: AdaptiveKLLoss}
    grid: {model.policy_loss.target_kl: [0.003, 0.01, 0.03]}
  fixed:
    model: {policy_loss: FixedKLLoss}
    grid: {model.policy_loss.beta: [0.3, 1, 3, 10]}
  none:
    model: {policy_loss: UnclippedLoss}
