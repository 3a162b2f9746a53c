"""Bringing what earlier releases stored up to date, so that it means what it meant."""

from typing import Any

#: The settings of an ``ActorCritic``, as a run of the first release wrote them all out.
FIRST_AGENT_SETTINGS = {
    *("hidden_sizes", "activation", "initial_log_std", "orthogonal_init", "shared", "encoders"),
    *("normalize_observations", "freeze_normalizer", "continuous_head", "rescale_actions"),
    *("memory", "memory_size", "sequence_length", "critic_only"),
}
#: Class paths that a config may hold, from modules that are gone.
RENAMED = {
    "ppo_lightning.module.PPO": "ppo_lightning.PPO",
    "ppo_lightning.trpo.TRPO": "ppo_lightning.TRPO",
}
#: Shipped configs that have changed since a release, oldest first. Each goes by the digest of the
#: flag that held it in a study's ``job.json``.
SUPERSEDED = {
    "054c366fd2849abf": "mujoco",  # 8da1df7
    "bf4d6fc0c9c45617": "mujoco",  # f52f36c
    "0c711b235ef07818": "dapo",  # f52f36c
    "f56e277281be641f": "vapo",  # f52f36c
}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """The first release had no ``value_head``, and its critics were what null gives."""
    model = config.get("model")
    if isinstance(model, dict) and str(model.get("class_path")) in RENAMED:
        model["class_path"] = RENAMED[model["class_path"]]
    agent: Any = config
    for key in ("model", "init_args", "agent", "init_args"):
        agent = agent.get(key) if isinstance(agent, dict) else None
    if isinstance(agent, dict) and agent.keys() >= FIRST_AGENT_SETTINGS:
        agent.setdefault("value_head", None)
    return config


def with_linear_critics(settings: Any) -> Any:
    """A copy in which each ``ActorCritic`` has the ``value_head`` that was once its default."""
    if not isinstance(settings, dict):
        return settings
    if settings.keys() >= {*FIRST_AGENT_SETTINGS, "value_head"}:
        return settings | {"value_head": None}
    return {key: with_linear_critics(value) for key, value in settings.items()}


def migrate_checkpoint(checkpoint: dict[str, Any], saved: dict[str, Any]) -> None:
    """Add to this library's entry, ``saved``, what an earlier release kept elsewhere."""
    described = saved.get("algorithm", {}).get("settings", {}).get("transforms", [])
    classes = {
        f"transforms.{index}": recipe["class_path"].rpartition(".")[2]
        for index, recipe in enumerate(described)
    }
    saved.setdefault("classes", classes)
    names = {"Cloning": "the demonstrations", "Distillation": "the teacher"}
    sources = {
        names[name]: f"{int(checkpoint['state_dict'][f'{place}.checksum']):08x}"
        for place, name in classes.items()
        if name in names and f"{place}.checksum" in checkpoint["state_dict"]
    }
    saved.setdefault("sources", sources)
