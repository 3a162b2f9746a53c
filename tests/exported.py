"""Running an exported policy on arrays, by name."""

import onnxruntime
import torch


def runner(path):
    if path.endswith(".pt2"):
        program = torch.export.load(path).module()
        return lambda feed: {
            k: v.numpy() for k, v in program({k: torch.tensor(v) for k, v in feed.items()}).items()
        }
    session = onnxruntime.InferenceSession(path)
    return lambda feed: dict(
        zip([o.name for o in session.get_outputs()], session.run(None, feed), strict=True)
    )
