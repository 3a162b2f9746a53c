import subprocess
import sys

SCRIPT = """
import sys
from ppo_lightning.cli.startup import import_command

import_command("ppo_lightning.cli.fit", needs_lightning=True)
print([name for name in sys.modules if name.startswith(("mujoco", "scipy.signal"))])

import mujoco, scipy.signal
from torchrl.envs.custom.mujoco import _backends

model = mujoco.MjModel.from_xml_string("<mujoco/>")
print(_backends._has_mujoco, model.nbody, scipy.signal.convolve([1, 2], [1, 1]))
"""


def test_packages_that_start_up_skips_are_whole_when_asked_for():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert output.splitlines()[-2:] == ["[]", "True 1 [1 3 2]"]
