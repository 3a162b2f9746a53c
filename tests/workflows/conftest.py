from functools import cache

import pytest


@pytest.fixture(autouse=True, scope="session")
def _one_table_of_onnx_operators():
    """Each export would spend a second on building the same one."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))
        )
        yield
