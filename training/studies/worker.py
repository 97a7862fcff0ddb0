"""One run of a sweep: started, or resumed with the settings that the sweep has now."""

import sys
from pathlib import Path

from ...configs import load
from ..errors import describe
from ..settings import FREE_ON_RESUME
from .sweep import ERROR_MARK, planned


def train_planned(root: Path, name: str) -> None:
    from ..run import train

    path = planned(root, name, "toml")
    config = load(path, out=root / name)
    train(preset=path, resume=True, quiet=True, **{k: getattr(config, k) for k in FREE_ON_RESUME})


if __name__ == "__main__":
    try:
        train_planned(Path(sys.argv[1]), sys.argv[2])
    except (Exception, KeyboardInterrupt) as error:
        sys.exit(ERROR_MARK + describe(error))
