import argparse
from typing import NoReturn

from ppo_lightning.errors import SettingError


class PlainParser(argparse.ArgumentParser):
    """The standard library's parser, with errors in the program's one-line form."""

    def error(self, message: str) -> NoReturn:
        raise SettingError(message)
