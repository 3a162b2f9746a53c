import pytest

from ppo_lightning import PPO, TRPO, ClipLoss
from ppo_lightning.language.reference import may_read_reference


@pytest.mark.parametrize("stock", [PPO, TRPO, ClipLoss])
def test_a_subclass_may_read_the_reference_unless_it_says_otherwise(stock):
    class Own(stock):
        pass

    class Declining(stock):
        needs_reference = False

    assert [may_read_reference(each()) for each in (stock, Own, Declining)] == [False, True, False]
