"""Which settings have no effect beside which others."""

from collections.abc import Callable, Collection
from typing import Any

from .schema import NEVER_ACTING, Config

BUILT_IN_RULE = (
    "double loss huber_threshold munchausen temperature conservative cloning noise_shared ensemble "
    "online_bonus absolute_errors"
)
EPSILON = "epsilon_start epsilon_end epsilon_decay epsilon_steps epsilon_delay"
ATARI = "sticky_actions noop_max frame_skip fire_on_reset life_loss_terminal"
CONVOLUTIONS = "convolutions same_padding frame_differences muon bfloat16"

# A switch, and the settings that only tune it.
TUNING = {
    "prioritized": "alpha beta beta_steps",
    "recurrent": "recurrent_units sequence_length burn_in",
    "noisy": "noise_sigma noise_truncated noise_bias_by_outputs noise_shared eval_noise",
    "double": "noise_shared",
    "munchausen": "temperature online_bonus",
    "hindsight": "hindsight_share",
    "anneal_steps": "n_step_start gamma_start",
    "reset_every": "reset_until reset_keep",
    "actors": "actor_epsilon piece_steps ray_address",
    "stop_early": "stop_return",
    "eval_episodes": "test_env test_env_kwargs test_seed baselines",
    "validate_every": "validation_starts validate_above validation_episodes validation_steps",
}
# A setting, the values of it that make others idle, and those others.
OVERRIDING: list[tuple[str, Callable[[Any], Any], str]] = [
    ("rule", bool, BUILT_IN_RULE),
    (
        "network",
        bool,
        "convolutions same_padding frame_differences pixel_offset pixel_scale bfloat16",
    ),
    ("impala_width", bool, "convolutions same_padding"),
    ("explorer", bool, f"random_warmup random_opening actor_epsilon epsilon_hold {EPSILON}"),
    ("ensemble", bool, "loss huber_threshold random_opening"),
    ("random_opening", bool, "epsilon_hold"),
    (
        "offline",
        bool,
        f"explorer epsilon_hold update_every random_warmup random_opening {EPSILON} "
        + " ".join(NEVER_ACTING),
    ),
    ("init_from", bool, "init"),
    ("actors", bool, EPSILON),
    ("cloning", bool, "conservative double loss huber_threshold target_tau n_step anneal_steps"),
    ("munchausen", bool, "double"),
    ("score_steps", bool, "score_episodes"),
    ("validation_steps", bool, "validation_episodes"),
    ("distribution", lambda kind: kind != "none", "loss"),
    ("distribution", lambda kind: kind == "none", "atoms"),
    ("distribution", lambda kind: kind == "categorical", "huber_threshold"),
    ("distribution", lambda kind: kind != "categorical", "value_min value_max"),
    ("distribution", lambda kind: kind in ("none", "categorical"), "absolute_errors"),
    ("optimizer", lambda name: name == "adam", "rmsprop_decay"),
]


def idle_settings(config: Config, typed: Collection[str] = ()) -> dict[str, str]:
    """Return the reason for each setting that has no effect in `config`.

    Whoever has `typed` a switch off knows that its tuning is idle, so that is left out.
    """
    idle: dict[str, str] = {}
    for switch, names in TUNING.items():
        if not (getattr(config, switch) or switch in typed):
            idle |= dict.fromkeys(names.split(), f"unless you set {switch}")
    for other, overrides, names in OVERRIDING:
        if overrides(value := getattr(config, other)):
            idle |= dict.fromkeys(names.split(), f"while {other} is {value!r}")
    if config.distribution == "none" and config.loss == "squared":
        idle["huber_threshold"] = "while loss is 'squared'"
    return idle
