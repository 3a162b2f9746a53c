# REINFORCE++ (arXiv 2501.03262): no critic, with the clip loss and the token penalty kept.
# Lay it over a language config: --config sentiment --config reinforce_plus_plus
model:
  estimator:
    class_path: MonteCarlo
    init_args: {gamma: 1.0, baseline: false}
  policy_loss: ClipLoss
  value_loss: null
  normalize_advantages: true
