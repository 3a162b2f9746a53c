from ppo_lightning.runtime.graph import Graph, HeldParameter

__all__ = ["Graph", "HeldParameter"]
