"""Every setting of a run. The defaults are plain DQN. Lengths and periods count agent steps,
summed over all envs."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from .values import LARGEST, ConfigError, Settings, incidental, setting

TINY = 1e-30
NAMELESS = "<python>"  # In a config, it starts the name of an object that cannot be imported.
# The settings that a run can work out for itself. It changes the first ones only in a game.
FOR_GAMES = (
    "convolutions", "same_padding", "board_head", "hidden", "muon", "prioritized", "double",
    "batch_size", "update_every", "learning_rate", "random_opening",
)  # fmt: skip
AUTOMATIC = (
    *FOR_GAMES, "steps", "learning_starts", "epsilon_steps", "epsilon_end", "learning_rate_steps",
    "validate_every", "gamma", "n_step", "target_every", "epsilon_hold", "score", "epsilon_delay",
    "capacity",
)  # fmt: skip
# What an offline run has in place of the settings that are about acting.
NEVER_ACTING = {
    "num_envs": 1,
    "overlap": False,
    "actors": 0,
    "learning_starts": 0,
    "updates_per_burst": 1,
    "demonstration_share": 0.0,
    "validate_above": -LARGEST,
}


@dataclass(frozen=True, kw_only=True, repr=False)
class RunConfig(Settings):
    """How long a run is, where it runs, and what it writes."""

    TITLE = "The run"

    steps: int = incidental(100_000, "total env steps", 1)
    seed: int = setting(0, "seeds the envs, the memory and the agent", in_protocol=False)
    out: str = incidental("", "the run's folder; by default a new one under runs/")
    label: str = incidental("", "the run's name in reports")
    automatic: tuple[str, ...] = incidental(
        (), "the settings that the run works out for itself, unless you give them"
    )
    init_from: str = setting(
        "", "a run's folder or a model file, whose weights the run starts with", names="file"
    )
    device: str = incidental("auto", "cpu, cuda, cuda:N, or auto for a GPU where it helps")
    threads: int = incidental(
        0, "CPU threads; 0 takes one for vectors, up to 8 for images; overlap doubles that", 0, 1024
    )
    overlap: bool = setting(False, "act while learning, with weights that are one burst old")
    actors: int = setting(0, "let this many actors on Ray play num_envs envs each", 0, 4096)
    actor_epsilon: float = setting(
        0.4, "the first actor's epsilon; the last has its 8th power", 0, 1
    )
    piece_steps: int = incidental(32, "steps of its envs that an actor sends at a time", 1, 10_000)
    ray_address: str = incidental("", "the actors' Ray cluster; by default one is started here")
    checkpoint_every: int = incidental(
        0, "steps between checkpoints; 0 is each minute, within 1% of the time"
    )
    log_every: int = setting(
        1_000, "steps between lines of loss, Q-values and other metrics", 1, in_protocol=False
    )
    log_info: tuple[str, ...] = incidental(
        (), "keys of an episode's last info, such as is_success, to log and to report"
    )
    tensorboard: bool = incidental(False, "also write TensorBoard events")
    callbacks: tuple[Any, ...] = setting(
        (), 'each "file.py:Class" or {name = "file.py:Class", ...}', may_change=True, names="code"
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class EnvConfig(Settings):
    """Which env to play, and how to wrap it."""

    TITLE = "The env"

    env: str = setting(
        "CartPole-v1",
        "an id, package:Id, module:callable or file.py:callable",
        in_protocol=False,
        names="code",
    )
    env_kwargs: dict = setting({}, "keyword arguments of the env, as {is_slippery = false}")
    wrappers: tuple[Any, ...] = setting(
        (), 'each "module:Class" or {name = "module:Class", ...}', names="code"
    )
    num_envs: int = setting(1, "copies of the env that step together", 1, 4096)
    async_envs: bool = setting(
        False, "run each copy in a process of its own, for slow envs", in_protocol=False
    )
    frame_stack: int = setting(1, "observations in a stack", 1, 256)
    sides: Literal["auto", "team", "opponents", "negamax"] = setting(
        "auto", "how a game's players stand to each other"
    )
    max_episode_steps: int = setting(0, "truncate episodes at this length; 0 keeps the env's own")
    clip_rewards: bool = setting(False, "learn from rewards clipped to -1..1; scores stay raw")
    sticky_actions: float = setting(0.25, "Atari: chance that a frame repeats an action", 0, 1)
    noop_max: int = setting(30, "Atari: a game starts with fewer no-op frames than this", 0, 1000)
    frame_skip: int = setting(4, "Atari: frames for which an action is held", 1, 1000)
    fire_on_reset: bool = setting(False, "Atari: press FIRE as a game starts")
    life_loss_terminal: bool = setting(False, "Atari: learn as if a lost life ended the game")


@dataclass(frozen=True, kw_only=True, repr=False)
class MemoryConfig(Settings):
    """What the replay memory holds, and how it is sampled."""

    TITLE = "The memory"

    capacity: int = setting(100_000, "the size of the replay buffer, in transitions", 1, 2**31 - 1)
    compact: bool = setting(
        False, "pack older frames with zstd: less RAM, slower samples", in_protocol=False
    )
    memory_directory: str = setting(
        "", "keep the packed frames in files there, not in the RAM", in_protocol=False, names="file"
    )
    gamma: float = setting(0.99, "the discount of a step", 0, 1)
    n_step: int = setting(1, "the steps in an n-step return", 1, 10_000)
    anneal_steps: int = setting(0, "steps in which n_step and gamma anneal; 0 keeps them fixed")
    n_step_start: int = setting(10, "the n_step that the annealing starts from", 1, 10_000)
    gamma_start: float = setting(0.97, "the gamma that it starts from", 0, 1)
    prioritized: bool = setting(False, "prioritized replay: sample by TD error")
    alpha: float = setting(0.6, "exponent of the priorities", 0, 1)
    beta: float = setting(0.4, "exponent of the importance weights when learning starts", 0, 1)
    beta_steps: int = setting(0, "the step at which beta reaches 1; 0 keeps it fixed")
    skip_newest: int = setting(0, "never sample this many newest rows, whose windows are short")
    preload: str = setting(
        "", "a saved memory, run, table or Minari dataset to start with", names="file"
    )
    offline: bool = setting(False, "learn from preload alone; steps then counts updates")
    demonstration_share: float = setting(
        0.0, "keep the preloaded rows for good, as this share of each batch", 0, 1
    )
    sequence_length: int = setting(40, "recurrent: steps of a sequence to learn from", 1, 10_000)
    burn_in: int = setting(10, "recurrent: steps before those that only warm the state", 0, 10_000)
    augment_shift: int = setting(0, "move sampled pictures by up to this many pixels", 0, 32)
    augment_intensity: float = setting(0.0, "scale their brightness, with this deviation", 0, 0.5)
    hindsight: bool = setting(False, "relabel goals with ones that the episode went on to achieve")
    hindsight_share: float = setting(0.8, "the chance that a sampled row is relabelled", 0, 1)


@dataclass(frozen=True, kw_only=True, repr=False)
class ScheduleConfig(Settings):
    """The schedules of epsilon, the updates and the target network."""

    TITLE = "When to explore and learn"

    learning_starts: int = setting(1_000, "steps before the first update")
    random_warmup: bool = setting(True, "act at random until learning starts")
    batch_size: int = setting(32, "transitions in an update; recurrent: sequences", 1, 2**20)
    update_every: int = setting(4, "steps between bursts of updates", 1)
    updates_per_burst: int = setting(1, "updates in a burst", 1, 2**20)
    target_every: int = setting(1_000, "steps between updates of the target network", 1)
    epsilon_start: float = setting(1.0, "the first chance of a random action", 0, 1)
    epsilon_end: float = setting(0.05, "the last chance of a random action", 0, 1)
    epsilon_decay: Literal["linear", "exponential"] = setting("linear", "how epsilon falls")
    epsilon_steps: int = setting(
        20_000, "steps in which epsilon falls (by a factor of e, if exponential)", 1
    )
    epsilon_delay: int = setting(0, "steps before epsilon starts to fall")
    epsilon_hold: int = setting(
        1, "every other env holds a random action for up to this many steps", 1, 10_000
    )
    random_opening: int = setting(0, "begin each episode with up to this many random actions")
    learning_rate_end: float = setting(0.0, "the learning rate at the end of its linear schedule")
    learning_rate_steps: int = setting(0, "the step at which it gets there; 0 keeps it fixed")
    reset_every: int = setting(0, "steps between resets of the network; 0 is never")
    reset_until: int = setting(0, "the last step at which a reset may come; 0 is no limit")
    reset_keep: float = setting(0.5, "the share of the encoder's weights that a reset keeps", 0, 1)


@dataclass(frozen=True, kw_only=True, repr=False)
class AgentConfig(Settings):
    """The settings of a `DQN`: its network, its built-in rule and its optimizer.

    Examples:
        >>> AgentConfig(double=True, hidden=[64, 64])
        AgentConfig(double=True, hidden=(64, 64))
    """

    TITLE = "The agent"

    scaling: bool = setting(False, "standardise observations and values inside the network")
    action_bins: int = setting(
        17, "even levels for each continuous part of an action, with both ends", 2, 1024
    )
    max_joint_actions: int = setting(
        256, "above this many combinations, each part of an action gets a head of its own", 1, 2**16
    )
    ensemble: int = setting(0, "explore with this many value functions with random priors", 0, 256)
    double: bool = setting(False, "choose the next action with the online network")
    dueling: bool = setting(False, "split the last hidden layer into value and advantage streams")
    distribution: Literal["none", "categorical", "quantile", "implicit"] = setting(
        "none", "learn the return's mean, or its distribution (C51, QR-DQN, IQN)"
    )
    atoms: int = setting(51, "atoms or quantiles of a distribution", 2, 1024)
    value_min: float = setting(
        -LARGEST, "categorical: the lowest atom; by default it follows the rewards", -1e30, 1e30
    )
    value_max: float = setting(LARGEST, "categorical: the highest atom, likewise", -1e30, 1e30)
    noisy: bool = setting(False, "explore with factorised noise in the dense layers")
    noise_sigma: float = setting(0.5, "the first scale of that noise", 0, 100)
    noise_truncated: bool = setting(False, "noisy: draw from a normal cut off at 2")
    noise_bias_by_outputs: bool = setting(
        False, "noisy: scale a bias's noise by outputs, not inputs"
    )
    noise_shared: bool = setting(False, "double: choose the next action with the learning noise")
    recurrent: bool = setting(False, "keep a state from step to step, in a GRU (R2D2)")
    recurrent_units: int = setting(128, "the size of that state", 1, 4096)
    munchausen: float = setting(0.0, "weight of the Munchausen bonus, such as 0.9", 0, 1)
    temperature: float = setting(0.03, "of the softmax policy in Munchausen targets", 1e-6)
    online_bonus: bool = setting(False, "munchausen: use the online network, as BTR does")
    layer_norm: bool = setting(False, "normalise each hidden dense layer")
    target_tau: float = setting(1.0, "how far a target update moves; 1 is a hard copy", TINY, 1)
    loss: Literal["huber", "squared", "clipped"] = setting(
        "squared", "only squared learns the mean; clipped limits weight times error, as in dqn_zoo"
    )
    huber_threshold: float = setting(1.0, "where Huber and quantile losses turn linear")
    absolute_errors: bool = setting(False, "prioritize quantiles by TD error, not loss (BTR)")
    conservative: float = setting(0.0, "weight of CQL's penalty on actions that the data lacks")
    cloning: bool = setting(False, "learn to repeat the stored actions, and no values")
    optimizer: Literal["adam", "rmsprop", "torch-rmsprop"] = setting(
        "adam", "RMSprop is centred, with eps inside the root; torch-rmsprop has it outside"
    )
    muon: bool = setting(False, "train the convolutions' kernels with Muon instead")
    learning_rate: float = setting(1e-3, "the optimizer's step size", TINY)
    optimizer_eps: float = setting(1e-8, "the optimizer's epsilon", TINY)
    rmsprop_decay: float = setting(0.95, "decay of RMSprop's running means", 0, 0.999999)
    weight_decay: float = setting(0.0, "shrinks weights, but not biases or gains, as AdamW does")
    max_grad_norm: float = setting(0.0, "limit of the gradient's norm; 0 is none")
    hidden: tuple[int, ...] = setting((128, 128), "widths of the dense layers", 1, 2**16)
    convolutions: tuple[tuple[int, int, int], ...] = setting(
        (), "[channels, kernel, stride] of each; by default they follow the image's size", 1, 4096
    )
    board_head: bool = setting(False, "value each square or column of a board by the same layers")
    impala_width: int = setting(0, "use IMPALA's encoder instead, this many times as wide", 0, 16)
    impala_pool: int = setting(0, "pool its output to a square with this side; 0 does not", 0, 64)
    spectral_norm: bool = setting(False, "normalise the convolutions of its residual blocks")
    same_padding: bool = setting(False, "pad convolutions as Dopamine does")
    pixel_offset: float = setting(0.0, "subtracted from pixels of 0..255", 0, 255)
    pixel_scale: float = setting(255.0, "pixels are then divided by this", TINY)
    frame_differences: int = setting(
        0, "see a stack of pictures as its newest frame and its changes, times this", 0, 64
    )
    init: Literal["fan-in", "xavier"] = setting("fan-in", "how weights are first drawn")
    shared_bias: bool = setting(False, "one output bias for all actions (Double DQN)")
    encoder_grad_scale: float = setting(1.0, "scales the gradient entering the convolutions")
    mask_key: str = setting("action_mask", "where obs or info holds legal actions; '' ignores it")
    fused: bool = incidental(
        True, "on a CPU, use our compiled convolutions, RMSprop and small networks"
    )
    bfloat16: bool = setting(False, "run convolutions in bfloat16, faster on some processors")
    cuda_pinned: bool = incidental(
        False, "untested: send batches from pinned memory while the GPU learns"
    )
    cuda_graph: bool = incidental(False, "untested: that, and act and learn by CUDA graphs")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_min >= self.value_max:
            raise ConfigError(f"value_min must be below value_max, which is {self.value_max}")
        if self.cloning and self.distribution != "none":
            raise ConfigError("cloning learns no values: set distribution to 'none'")
        if self.cloning and self.munchausen:
            raise ConfigError("cloning learns no values: set munchausen to 0")
        is_plain = self.distribution == "none" and not (self.munchausen or self.cloning)
        if self.ensemble and (self.recurrent or not is_plain):
            raise ConfigError(
                "an ensemble learns plain Q-values: leave out distribution, munchausen, cloning "
                "and recurrent, or set ensemble to 0"
            )
        if (self.spectral_norm or self.impala_pool) and not self.impala_width:
            raise ConfigError("spectral_norm and impala_pool need IMPALA: set impala_width")
        if self.huber_threshold == 0 and self.distribution == "none" and self.loss != "squared":
            raise ConfigError("huber_threshold must be above 0, unless distribution is quantile")


@dataclass(frozen=True, kw_only=True, repr=False)
class EvalConfig(Settings):
    """How the agent is validated during the run, and scored at its end."""

    TITLE = "The score"

    score: Literal["last", "best", "training"] = setting(
        "last", "the last agent's, that of the best in validation, or the training return"
    )
    score_episodes: int = setting(100, "a training score is the mean of this many last episodes", 1)
    score_steps: int = setting(0, "replaces score_episodes with this many last steps")
    eval_episodes: int = incidental(100, "fresh episodes in the final evaluation")
    eval_epsilon: float = setting(0.0, "chance of a random action in evaluation", 0, 1)
    eval_noise: bool = setting(False, "leave noisy layers on in evaluation")
    eval_env: str = setting("", "validate, and by default score, on this env instead", names="code")
    eval_env_kwargs: dict = setting({}, "keyword arguments of that env")
    test_env: str = setting(
        "", "take the final score on this env, and nothing else", may_change=True, names="code"
    )
    test_env_kwargs: dict = setting({}, "keyword arguments of that env", may_change=True)
    test_seed: int = incidental(0, "chooses the test episodes, which are the same in every run")
    baselines: dict = incidental(
        {}, 'rules to score beside the agent, as {mine = "file.py:function"}', names="code"
    )
    eval_max_steps: int = setting(
        0, "cut evaluation episodes here; 0 cuts only those that seem never to end"
    )
    eval_envs: int = setting(10, "copies of the env in evaluation", 1, 4096, in_protocol=False)
    validate_every: int = setting(0, "steps between validations; 0 is never")
    validation_starts: int = setting(0, "steps before the first validation")
    validate_above: float = setting(
        -LARGEST, "put validations off while the last 10 training episodes average less", -LARGEST
    )
    validation_episodes: int = setting(10, "episodes in a validation", 1)
    validation_steps: int = setting(0, "replaces validation_episodes with this many steps")
    stop_early: bool = setting(
        False, "end the run once a validation reaches stop_return", may_change=True
    )
    stop_return: float = setting(0.0, "the mean return that counts as solved", -LARGEST)
    held_out_states: int = setting(
        256, "states on which Q-values are measured; 0 turns that off", in_protocol=False
    )


GROUPS = (RunConfig, EnvConfig, MemoryConfig, ScheduleConfig, AgentConfig, EvalConfig)


@dataclass(frozen=True, kw_only=True, repr=False)
class Config(EvalConfig, AgentConfig, ScheduleConfig, MemoryConfig, EnvConfig, RunConfig):
    """All the settings, flat: `learning_rate` in a file is `--learning-rate` as a flag.

    A config cannot be changed, and checks each value as it is made. Its own defaults are plain DQN.
    `load` makes one from a preset.

    Examples:
        >>> Config(env="Acrobot-v1", n_step=3)
        Config(env='Acrobot-v1', n_step=3)
    """

    network: str = setting(
        "", "module:callable or file.py:callable that makes your own encoder", names="code"
    )
    rule: Any = setting(
        "", 'your own learning rule: "file.py:Class" or {name = "file.py:Class", ...}', names="code"
    )

    explorer: Any = setting("", "your own way to choose actions, named as a rule is", names="code")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.score == "best" and not self.validate_every:
            raise ConfigError(
                "score = 'best' needs validations: set validate_every above 0, or score to 'last'"
            )
        if self.stop_early and self.score != "best":
            raise ConfigError("stop_early keeps the best agent in validation: set score to 'best'")
        if self.learning_rate_end and not self.learning_rate_steps:
            raise ConfigError(
                "learning_rate_end needs learning_rate_steps, the step to reach it. "
                "For a fixed rate, set both to 0"
            )
        if self.offline:
            self._require_fit_for_offline()
        if self.actors and self.overlap:
            raise ConfigError("actors already play while the learner learns: turn overlap off")
        if self.hindsight and self.frame_stack > 1:
            raise ConfigError("hindsight cannot relabel a stack of goals: set frame_stack to 1")
        if self.hindsight and self.recurrent:
            raise ConfigError(
                "hindsight and recurrent do not combine: a stored state has seen the real goal"
            )
        if self.skip_newest and (self.hindsight or self.recurrent):
            raise ConfigError("hindsight and recurrent draw their own rows: set skip_newest to 0")
        if self.anneal_steps and 1 in (self.gamma, self.gamma_start):
            raise ConfigError("1 - gamma anneals by a constant factor: set both gammas below 1")
        if self.demonstration_share and not self.preload:
            raise ConfigError("demonstration_share needs preload, which names the demonstrations")
        if self.demonstration_share and not 0 < self.demonstrations_in_a_batch < self.batch_size:
            raise ConfigError(
                f"demonstration_share must leave rows of both kinds in a batch of {self.batch_size}"
            )
        for name in set(self.automatic) - set(AUTOMATIC):
            raise ConfigError(f"a run cannot work out {name!r}, but only {', '.join(AUTOMATIC)}")
        _require_names("each of wrappers", self.wrappers)
        _require_names("each of callbacks", self.callbacks)
        if not all(isinstance(name, str) for name in self.baselines.values()):
            raise ConfigError(f'each of baselines must be "file.py:function", not {self.baselines}')
        _require_names("rule", [self.rule])
        _require_names("explorer", [self.explorer])

    def _require_fit_for_offline(self) -> None:
        if not self.preload:
            raise ConfigError("offline needs preload, which names the data to learn from")
        for key, value in NEVER_ACTING.items():
            if getattr(self, key) != value:
                raise ConfigError(f"an offline run never acts, so leave {key} at {value!r}")
        if self.score == "training":
            raise ConfigError("an offline run has no training return: set score to 'last'")
        is_scored = self.eval_episodes and not self.test_env
        if not self.has_an_env and (self.validate_every or is_scored or self.hindsight):
            raise ConfigError("validation, evaluation and hindsight need an env: give one as env")

    @property
    def has_an_env(self) -> bool:
        """Only an offline run can do without one."""
        return bool(self.env or self.eval_env)

    def for_validation(self) -> "Config":
        """Return the config with the env that validates in place of the one that trains."""
        return self.with_env(self.eval_env, self.eval_env_kwargs)

    def for_test(self) -> "Config":
        """Return the config with the env that gives the final score."""
        return self.for_validation().with_env(self.test_env, self.test_env_kwargs)

    def with_env(self, env: str, kwargs: dict) -> "Config":
        """Return the config with another env. The same env keeps its keyword arguments."""
        is_same_env = not env or env == self.env != NAMELESS
        inherited = self.env_kwargs if is_same_env else {}
        return replace(self, env=env or self.env, env_kwargs=inherited | kwargs)

    @property
    def demonstrations_in_a_batch(self) -> int:
        """`demonstration_share`, in rows."""
        return round(self.demonstration_share * self.batch_size)


def _require_names(what: str, entries: Iterable[Any]) -> None:
    for entry in entries:
        name = entry.get("name") if isinstance(entry, dict) else entry
        if not isinstance(name, str):
            raise ConfigError(
                f'{what} must be "module:Class" or {{name = "module:Class", ...}}, not {entry!r}'
            )


FIELDS = {field.name: field for field in fields(Config)}


def settings_that(trait: str, kind: str = "") -> list[str]:
    """Return the settings that have a trait of `setting`, such as "may_change", or one `kind`."""
    traits = {name: field.metadata[trait] for name, field in FIELDS.items()}
    return [name for name, own in traits.items() if (own == kind if kind else own)]
