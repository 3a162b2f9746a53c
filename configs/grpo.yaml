# GRPO (arXiv 2402.03300): scores standardised within groups, and a KL to the reference in the loss.
# Lay it over a language config: --config sums --config grpo
data:
  responses_per_prompt: 8
  drop_equal_groups: false
model:
  transforms: []
  estimator:
    class_path: GroupBaseline
    init_args: {standardize: true, leave_one_out: false}
  policy_loss:
    class_path: ClipLoss
    init_args: {epsilon: 0.2, epsilon_high: null, average_over: responses}
  extra_objectives:
    reference_kl:
      class_path: ReferenceKLLoss
      init_args: {beta: 0.04, average_over: responses}
  value_loss: null
  entropy: null
  normalize_advantages: false
  critic_warmup_steps: 0
