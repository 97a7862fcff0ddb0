"""Trains CartPole with each switch of the DQN family alone, and with all together.

python benchmarks/switches.py
"""

import tempfile

from relive.training import train

PLAIN = {
    "double": False,
    "n_step": 1,
    "gamma": 0.99,
    "learning_rate": 2e-3,
    "update_every": 4,
    "batch_size": 64,
    "capacity": 32_000,
    "target_every": 100,
    "validation_episodes": 10,
}
CATEGORICAL = {"distribution": "categorical", "value_min": 0, "value_max": 100}
NOISY = {"noisy": True, "epsilon_start": 0, "epsilon_end": 0}
SWITCHES = {
    "none": {},
    "double": {"double": True},
    "dueling": {"dueling": True},
    "prioritized": {"prioritized": True, "beta_steps": 32_000},
    "n-step": {"n_step": 10},
    "categorical": CATEGORICAL,
    "quantile": {"distribution": "quantile", "atoms": 16},
    "noisy": NOISY,
    "LayerNorm": {"layer_norm": True},
    "soft target": {"target_tau": 0.08, "target_every": 8},
}


def together(without: str) -> dict:
    """A network has one distribution, so there are two ways to have them all."""
    return {k: v for name, switch in SWITCHES.items() if name != without for k, v in switch.items()}


if __name__ == "__main__":
    cases = SWITCHES | {
        "all, categorical": together("quantile"),
        "all, quantile": together("categorical"),
    }
    print("| Switch | Seed 0 | Seed 1 |\n|---|---|---|")
    for name, settings in cases.items():
        scores = []
        for seed in range(2):
            with tempfile.TemporaryDirectory() as out:
                scores.append(
                    train(out=out, seed=seed, quiet=True, **PLAIN | settings).summary["score"]
                )
        print(f"| {name} | {' | '.join(f'{score:.0f}' for score in scores)} |", flush=True)
