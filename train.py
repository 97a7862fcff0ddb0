"""Train a DQN. With no arguments, on CartPole. `python train.py --help` lists the settings."""

import sys

try:
    from relive.training.cli import main
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}. Install the project first: pip install -e .")

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
