# Dr. GRPO (arXiv 2503.20783): GRPO that divides by neither the deviation nor a response's length.
# Lay it over a language config: --config sums --config dr_grpo
data:
  responses_per_prompt: 8
  drop_equal_groups: false
model:
  transforms: []
  estimator:
    class_path: GroupBaseline
    init_args: {standardize: false, leave_one_out: false}
  policy_loss:
    class_path: ClipLoss
    init_args: {epsilon: 0.2, epsilon_high: null, average_over: constant}
  extra_objectives: null
  value_loss: null
  entropy: null
  normalize_advantages: false
  critic_warmup_steps: 0
