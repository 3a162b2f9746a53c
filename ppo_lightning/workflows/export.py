"""A saved run's policy as one file or folder that runs without this library."""

import os

from ppo_lightning.workflows.policy import TextPolicy, load_policy


def export(
    run: str | os.PathLike[str],
    *,
    output: str,
    adapter: bool = False,
    team: str | None = None,
    trust: bool = False,
) -> dict[str, list[str]]:
    """Write the policy for deployment, and return the names of a file's inputs and outputs.

    Args:
        run: A run folder or a checkpoint.
        output: A file ending in .onnx, or in .pt2 for torch.export. For a language model, a folder.
        adapter: For a language model, write its LoRA adapter in place of the merged model.
        team: In a game with several teams, whose networks to write.
        trust: Allow importing a module that lies in the run's own folder.
    """
    policy = load_policy(run, trust=trust)
    if isinstance(policy, TextPolicy):
        policy.merges_in_place = True  # nothing else uses it, and a copy may not fit in memory
    return policy.export(output, adapter=adapter, team=team)
