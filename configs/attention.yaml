# Attention in place of a recurrent layer. Lay it over another: --config memory --config attention
model:
  agent:
    memory:
      class_path: Attention
      init_args: {window: 16}
