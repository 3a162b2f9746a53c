# GSPO (arXiv 2507.18071): GRPO's advantages, with one ratio for a response, taken per token.
# Lay it over a language config: --config sums --config gspo
data:
  responses_per_prompt: 8
  drop_equal_groups: false
model:
  transforms: []
  estimator:
    class_path: GroupBaseline
    init_args: {standardize: true, leave_one_out: false}
  policy_loss:
    class_path: SequenceClipLoss
    init_args: {epsilon: 3e-4, epsilon_high: 4e-4, per_token: true}
  extra_objectives: null
  value_loss: null
  entropy: null
  normalize_advantages: false
  critic_warmup_steps: 0
