"""The standard Atari pipeline, on ale-py's vector env.

ale-py presses FIRE for one frame of a reset. With sticky actions, the emulator repeats its no-op
instead in a quarter of all games, and Breakout then waits for a serve. A vector env cannot step one
game alone to press again, and the screen does not show whether the press counted. So this follows
the emulator's random numbers, and resets a game again if they have swallowed its press. No action
of the agent is replaced, and no step is hidden from it.
"""

import copy
import difflib
import re
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from ale_py import Action, roms
from ale_py.vector_env import AtariVectorEnv

from ..memory import ReplayMemory, checks
from .base import Info, Recording, Step
from .capturing import stacking_for
from .vector import VectorCapture

ENV_ID = re.compile(r"(?:ale_py:)?(ALE/)?(\w+?)(NoFrameskip|Deterministic)?(-v[045])?")
NO_SEED = -1
ROLLS_A_FRAME = 2  # One for each player. The first player's comes first.
MOST_RESETS = 200  # This bounds the time that a reset takes when nearly every action sticks.
# These games play through their own menus as they reset, which uses up an unknown number of rolls.
SELF_STARTING = ("berzerk", "double_dunk")


def atari(
    game: str,
    memory: ReplayMemory | None = None,
    *,
    num_envs: int = 1,
    sticky_actions: float = 0.25,
    noop_max: int = 30,
    fire_on_reset: bool = True,
    life_loss_terminal: bool = True,
    clip_rewards: bool = True,
    frame_stack: int = 4,
    frame_skip: int = 4,
    max_episode_steps: int = 27_000,
    threads: int = 0,
) -> Any:
    """Make a vector env of an Atari game, with the standard preprocessing.

    Each frame is the maximum of the last two that were skipped, in grey and 84 by 84. The env
    always returns whole games with raw rewards.

    Args:
        game: "ALE/Pong-v5", "PongNoFrameskip-v4" or "pong". It names the game and nothing else.
        memory: The `ReplayMemory` to fill, if any.
        num_envs: Copies of the game that step together.
        sticky_actions: The chance that a frame repeats the previous action.
        noop_max: A game starts with fewer no-op frames than this.
        fire_on_reset: Press FIRE as a game starts. It is not pressed after a lost life.
        life_loss_terminal: In `memory`, end the episode at each lost life.
        clip_rewards: In `memory`, clip rewards to the range from -1 to 1.
        frame_stack: Frames in an observation.
        frame_skip: Frames for which an action is held.
        max_episode_steps: Truncate a game after this many steps.
        threads: Threads for the emulator. With 0, each copy gets one if there are enough cores.

    Returns:
        A vector env whose observations are uint8 of shape (num_envs, frame_stack, 84, 84).

    Examples:
        >>> env = atari("ALE/Pong-v5", ReplayMemory(1_000), num_envs=2)
        >>> env.reset(seed=0)[0].shape
        (2, 4, 84, 84)
    """
    if memory is not None:
        stacking_for(memory, frame_stack, "zero")
    frame_skip = checks.count("frame_skip", frame_skip)
    longest = checks.count("max_episode_steps", max_episode_steps) * frame_skip
    env = ServingAtariEnv(
        rom_name(game),
        checks.count("num_envs", num_envs),
        num_threads=checks.count("threads", threads, 0),
        max_num_frames_per_episode=min(longest, 2**30),
        repeat_action_probability=checks.fraction("sticky_actions", sticky_actions),
        stack_num=checks.count("frame_stack", frame_stack, 1, checks.MAX_STACK),
        frameskip=frame_skip,
        maxpool=frame_skip > 1,
        noop_max=checks.count("noop_max", noop_max, 0),
        use_fire_reset=fire_on_reset,
        reward_clipping=False,  # The emulator's own would hide the score.
    )
    if memory is None:
        return env
    hook = partial(for_learning, clip_rewards=clip_rewards, life_loss_terminal=life_loss_terminal)
    return VectorCapture(env, memory, None, "zero", Recording(hook))


def allow_swallowed_fire(env: Any) -> None:
    """Step an env from `atari` as release 0.1 did, where sticky actions could swallow FIRE.

    A run that began under that release needs this to replay its checkpoints. Call it before the
    env's first reset.
    """
    env.unwrapped.ensures_fire = False


def for_learning(step: Step, clip_rewards: bool, life_loss_terminal: bool) -> Step:
    """Return the step to store: its reward clipped to [-1, 1], and a lost life made terminal."""
    if clip_rewards:
        step = step._replace(reward=np.minimum(np.maximum(step.reward, -1), 1))
    if life_loss_terminal:
        lost_a_life = step.info["lives"] < step.previous_info["lives"]
        step = step._replace(terminated=step.terminated | lost_a_life)
    return step


def game_id(rom: str) -> str:
    """Return the Gymnasium id of a ROM, such as "ALE/MsPacman-v5" for "ms_pacman"."""
    return f"ALE/{rom.title().replace('_', '')}-v5"


@cache
def game_ids() -> dict[str, str]:
    """Map the Gymnasium id of each game to the name of its ROM."""
    names = set(roms.get_all_rom_ids()) - {"combat", "joust", "maze_craze", "warlords"}  # 2 players
    return {game_id(name): name for name in sorted(names)}


def find_rom(env_id: str) -> str | None:
    """Return the ROM that an id or a game's name stands for, or None."""
    match = ENV_ID.fullmatch(env_id)
    if not match:
        return None
    wanted = match[2].replace("_", "").lower()
    return next((rom for rom in game_ids().values() if rom.replace("_", "") == wanted), None)


def rom_name(env_id: str) -> str:
    """Return what `find_rom` finds, or raise an error that names the nearest games."""
    if rom := find_rom(env_id):
        return rom
    nearest = difflib.get_close_matches(env_id, game_ids(), 3, 0)
    raise ValueError(f"{env_id!r} is not an Atari game. The nearest are {', '.join(nearest)}.")


class Dice(NamedTuple):
    """A copy of one emulator's Mersenne Twister, as it stood when its current game began."""

    generator: np.random.RandomState
    began_at: int
    """The emulator's count of frames at that time."""
    unrolled_frames: int
    """The frames that each reset spends on choosing the game's mode. They roll no dice."""

    @classmethod
    def seeded(cls, seed: int, began_at: int) -> "Dice":
        """Start the dice of an emulator that has just been seeded.

        Seeding loads the game anew, and the only frames so far are those of the load's reset.
        """
        return cls(np.random.RandomState(seed), began_at, unrolled_frames=began_at)

    def at_next_game(self, began_at: int) -> "Dice":
        """Return the dice after all the frames of the current game."""
        generator = copy.deepcopy(self.generator)
        _roll(generator, ROLLS_A_FRAME * max(0, began_at - self.began_at - self.unrolled_frames))
        return Dice(generator, began_at, self.unrolled_frames)

    def swallow_fire(self, sticky_actions: float) -> bool:
        """Return whether the game's first frame repeats the action before it."""
        return bool(_roll(copy.deepcopy(self.generator), 1)[0] / 2**32 < sticky_actions)


def _roll(generator: np.random.RandomState, times: int) -> np.ndarray:
    return generator.randint(2**32, size=times, dtype=np.uint32)


class ServingAtariEnv(AtariVectorEnv):
    """ale-py's vector env with next-step autoreset, in which FIRE on reset always counts."""

    def __init__(self, game: str, num_envs: int, **options: Any) -> None:
        super().__init__(game, num_envs, **options)
        self._sticky_actions = options["repeat_action_probability"]
        presses_fire = options["use_fire_reset"] and Action.FIRE in self.ale.get_action_set()
        can_be_swallowed = 0 < self._sticky_actions < 1 and game not in SELF_STARTING
        self.ensures_fire = presses_fire and can_be_swallowed
        self._dice: dict[int, Dice] = {}
        self._ended = np.zeros(num_envs, bool)

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset all games, or those of `options["reset_mask"]`, until FIRE has counted in each."""
        if not self.ensures_fire:
            return super().reset(seed=seed, options=options)
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        envs = np.flatnonzero(mask).tolist()
        seeds = self._seeds(seed, envs)
        # If this call is interrupted, the next must not trust dice from before a new seed.
        known = self._dice
        self._dice = {i: dice for i, dice in known.items() if i not in envs}
        try:
            obs, info = super().reset(seed=seeds, options=options)
        except (TypeError, ValueError):  # The arguments were refused, and no game was reset.
            self._dice = known
            raise
        self._ended = self._ended & ~mask
        for i, new_seed in zip(envs, seeds.tolist(), strict=True):
            if new_seed < 0:
                self._dice[i] = known[i].at_next_game(_began_at(info, i))
            else:
                self._dice[i] = Dice.seeded(new_seed, _began_at(info, i))
        return self._serve(envs, obs, info)

    def _seeds(self, seed: Any, envs: list[int]) -> Any:
        """Return a seed for each of `envs`. Only the dice of a seeded emulator can be followed."""
        if seed is None:
            seed = np.full(len(envs), NO_SEED)
        elif isinstance(seed, int):
            seed = np.arange(seed, seed + len(envs))
        if not isinstance(seed, np.ndarray) or seed.shape != (len(envs),):
            return seed  # ale-py refuses it.
        is_unknown = np.array([i not in self._dice for i in envs], bool) & (seed < 0)
        return np.where(is_unknown, np.random.default_rng().integers(2**31, size=len(envs)), seed)

    def step(self, actions: np.ndarray) -> tuple:
        """Step every game, or reset it if it had ended."""
        self.send(actions)
        return self.recv()

    def recv(self) -> tuple:
        """Return the results of `send`."""
        obs, reward, terminated, truncated, info = super().recv()
        if self.ensures_fire:
            was_ended = self._ended
            self._ended = terminated | truncated
            if True in was_ended.tolist():
                envs = [i for i in self._dice if was_ended[i]]
                self._follow(envs, info)
                obs, info = self._serve(envs, obs, info)
        return obs, reward, terminated, truncated, info

    def _follow(self, envs: list[int], info: Info) -> None:
        for i in envs:
            self._dice[i] = self._dice[i].at_next_game(_began_at(info, i))

    def _serve(self, envs: list[int], obs: np.ndarray, info: Info) -> tuple[np.ndarray, Info]:
        """Reset again those of the new games in `envs` whose FIRE was swallowed."""
        for _ in range(MOST_RESETS):
            envs = [i for i in envs if self._dice[i].swallow_fire(self._sticky_actions)]
            if not envs:
                break
            obs, info = super().reset(options={"reset_mask": np.isin(range(self.num_envs), envs)})
            self._follow(envs, info)
        return obs, info


def _began_at(info: Info, env: int) -> int:
    return int(info["frame_number"][env] - info["episode_frame_number"][env])
