"""The episodes that `ensemble=10` needs for Deep Sea at size 20, with a layout for each seed."""

import tempfile

from tasks import DeepSea

from relive.training import train

SIZE = 20

if __name__ == "__main__":
    for seed in range(101, 106):
        with tempfile.TemporaryDirectory() as out:
            summary = train(
                DeepSea, env_kwargs={"size": SIZE, "layout": seed}, ensemble=10, seed=seed,
                stop_early=True, stop_return=0.9, validate_every=4_000,
                out=out, threads=1, quiet=True,
            ).summary  # fmt: skip
        episodes = summary["steps"] // SIZE
        print(f"Seed {seed}: {summary['score']:.2f} after {episodes:,} episodes", flush=True)
