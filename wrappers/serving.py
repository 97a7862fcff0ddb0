"""An Atari vector env in which sticky actions never swallow the FIRE that starts a game.

ale-py presses FIRE for one frame of a reset. With sticky actions, the emulator repeats its no-op
instead in a quarter of all games, and Breakout then waits for a serve. A vector env cannot step one
game alone to press again, and the screen does not show whether the press counted. So this follows
the emulator's random numbers, and resets a game again if they have swallowed its press. No action
of the agent is replaced, and no step is hidden from it.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
from ale_py import Action
from ale_py.vector_env import AtariVectorEnv

NO_SEED = -1
ROLLS_A_FRAME = 2  # One for each player. The first player's comes first.
MOST_RESETS = 200  # This bounds the time that a reset takes when nearly every action sticks.
# These games play through their own menus as they reset, which uses up an unknown number of rolls.
SELF_STARTING = ("berzerk", "double_dunk")


class Dice(NamedTuple):
    """A copy of one emulator's Mersenne Twister, as it stood when its current game began."""

    generator: np.random.RandomState
    began_at: int
    """The emulator's count of frames at that time."""
    unrolled_frames: int
    """The frames that each reset spends on choosing the game's mode. They roll no dice."""

    @classmethod
    def seeded(cls, seed: int, began_at: int) -> "Dice":
        """Seeding loads the game anew, and the only frames so far are those of the load's reset."""
        return cls(np.random.RandomState(seed), began_at, unrolled_frames=began_at)

    def at_next_game(self, began_at: int) -> "Dice":
        """The dice after all the frames of the current game."""
        generator = copy.deepcopy(self.generator)
        _roll(generator, ROLLS_A_FRAME * max(0, began_at - self.began_at - self.unrolled_frames))
        return Dice(generator, began_at, self.unrolled_frames)

    def swallow_fire(self, sticky_actions: float) -> bool:
        """Whether the game's first frame repeats the action before it."""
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

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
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
        """A seed for each of `envs`. Only the dice of a seeded emulator can be followed."""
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
        """The results of `send`."""
        obs, reward, terminated, truncated, info = super().recv()
        if self.ensures_fire:
            was_ended = self._ended
            self._ended = terminated | truncated
            if True in was_ended.tolist():
                envs = [i for i in self._dice if was_ended[i]]
                self._follow(envs, info)
                obs, info = self._serve(envs, obs, info)
        return obs, reward, terminated, truncated, info

    def _follow(self, envs: list[int], info: dict[str, Any]) -> None:
        for i in envs:
            self._dice[i] = self._dice[i].at_next_game(_began_at(info, i))

    def _serve(self, envs: list[int], obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Reset again those of the new games in `envs` whose FIRE was swallowed."""
        for _ in range(MOST_RESETS):
            envs = [i for i in envs if self._dice[i].swallow_fire(self._sticky_actions)]
            if not envs:
                break
            obs, info = super().reset(options={"reset_mask": np.isin(range(self.num_envs), envs)})
            self._follow(envs, info)
        return obs, info


def _began_at(info: dict[str, Any], env: int) -> int:
    return int(info["frame_number"][env] - info["episode_frame_number"][env])
