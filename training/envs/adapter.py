"""The one place where a run meets a user's env. All behind it may trust what it returns."""

import dataclasses
import pickle
import random
from contextlib import ExitStack
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
import torch

from ...memory.checks import MAX_REWARD
from ...memory.hindsight import INFO, InfoLayout, pack_info
from ...wrappers.base import snapshot
from ..errors import EnvError, describe
from . import layers, sharing
from .finding import is_worker
from .masks import Masks
from .normalizing import Normalizers
from .values import Observations, read_flag, read_reward, short

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
ENDING = "relive_ending"
OLD_API = (
    "That is the old Gym API. In Gymnasium, reset(seed=None, options=None) returns (obs, info), "
    "and step returns (obs, reward, terminated, truncated, info). Change the env, or wrap it in "
    "shimmy's GymV21CompatibilityV0"
)


@dataclasses.dataclass
class Ending:
    """How an episode ended. A vector env passes an object like this on without looking inside."""

    info: dict[str, Any]
    own_return: float | None  # Without the env's reward wrappers, if it has any.
    was_cut: bool


class Adapter(gym.Wrapper):
    """The outermost wrapper of each copy of an env.

    It checks and converts what the env returns, and names the call in which anything goes wrong.
    Of `info` it passes on only the action mask and, at an episode's end, an `Ending`.

    Attributes:
        cut_at: The length at which evaluation cuts an episode, or 0.
        info_layout: If it is set, each step's `info` is also passed on, packed.
        keeps_info: Whether it is passed on whole instead.
    """

    def __init__(self, env: gym.Env, mask_key: str, closes_env: bool) -> None:
        super().__init__(env)
        self.cut_at = 0
        self.closes_env = closes_env
        self.time_limit = layers.time_limit(env)
        self._observations = Observations(env.observation_space)
        self.info_layout: InfoLayout | None = None
        self.keeps_info = self.watches_draws = self._has_drawn = False
        self._undrawn: Any = None
        self.wrappers_that_log = layers.wrappers_that_log(env)
        self._normalizers = Normalizers(env)
        self._is_normalized = bool(self._normalizers)
        self._steps = 0
        self._undo = ExitStack()
        self._undo.enter_context(sharing.claim(env))
        self._undo.callback(self._normalizers.thaw)
        layers.accept_any_reset(env, self._undo)
        self._recorders = layers.Recorders(env, self._undo)
        self._masks = Masks(env, mask_key, self._undo)
        self._tap = layers.RewardTap(env, self._undo)
        self.reward_wrappers = self._tap.wrappers

    @property
    def muted(self) -> frozenset[str]:
        """The classes of the user's recording wrappers that see none of the steps."""
        return self._recorders.muted

    @muted.setter
    def muted(self, kinds: frozenset[str]) -> None:
        self._recorders.muted = kinds

    @property
    def all_legal(self) -> Any:
        """A mask of ones like the env's, or None."""
        return self._masks.all_legal

    @property
    def unread_mask(self) -> str:
        """What seems to be an action mask and is not obeyed, as the first reset showed, or ""."""
        return self._masks.unread

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and check what it returns.

        The vector env's `options` are its own, and the env gets none.
        """
        if self._is_normalized:
            self._normalizers.before_reset(seed)
        if self.watches_draws:
            self._has_drawn = self._undrawn is not None and self.may_be_random()
            self._undrawn = [*self._draws()[:3], np.random.default_rng(seed).bit_generator.state]
        try:
            result = self.env.reset(seed=seed)
            if not (isinstance(result, tuple) and len(result) == 2 and _is_info(result[1])):
                raise EnvError(f"it returned {short(result)} and no info. {OLD_API}")
            obs = self._observations.read(result[0])
            info = self._masks.info_with_mask(result[1] or {}, False, False)
        except (Exception, SystemExit) as error:
            self._fail("reset", error)
        self._steps = 0
        self._tap.total = 0.0
        if self._is_normalized:
            self._normalizers.after_call()
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step the env, and check what it returns."""
        self._steps += 1
        try:
            result = self.env.step(action)
            # Most steps need no conversion, and testing for that costs less than a call.
            if type(result) is not tuple or len(result) != 5:
                result = _five_values(result)
            obs, reward, terminated, truncated, info = result
            if type(reward) is not float or not abs(reward) <= MAX_REWARD:
                reward = read_reward(reward)
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated = read_flag(terminated, "terminated")
                truncated = read_flag(truncated, "truncated")
            if type(info) is not dict:
                info = _five_values(result)[4] or {}
            obs = self._observations.read(obs)
            is_cut = self._steps == self.cut_at and not (terminated or truncated)
            ended = terminated or truncated or is_cut
            kept = self._masks.info_with_mask(info, terminated, ended)
            if ended:
                kept[ENDING] = self._ending(info, is_cut)
            if self.info_layout:
                kept[INFO] = pack_info(info, self.info_layout)
            elif self.keeps_info:
                kept[INFO] = info
        except (Exception, SystemExit) as error:
            self._fail(f"step({short(action)}), step {self._steps:,} of an episode", error)
        if self._is_normalized:
            self._normalizers.after_call()
        return obs, reward, terminated, truncated or is_cut, kept

    def _ending(self, info: Any, was_cut: bool) -> Ending:
        kept = {key: value for key, value in info.items() if not is_worker() or can_send(value)}
        own_return = read_reward(self._tap.total) if self._tap.wrappers else None
        return Ending(snapshot(kept), own_return, was_cut)

    def _fail(self, call: str, error: BaseException) -> NoReturn:
        if isinstance(error, EnvError):
            raise EnvError(f"in the env's {call}: {error}. Fix the env or its spaces.") from None
        if isinstance(error, SystemExit):
            advice = "An env must not exit the process: let it end the episode, or raise"
        elif self._has_old_api(call, error):
            advice = OLD_API
        else:
            advice = "Fix it there; `relive check` tries an env without training"
        raise EnvError(f"the env's {call} raised {describe(error)}. {advice}.") from error

    def _has_old_api(self, call: str, error: BaseException) -> bool:
        """Return whether an error comes from the old Gym API.

        A wrapper fails on the old API's values before they get here.
        """
        if call != "reset":
            return "expected 5, got 4" in str(error)
        try:
            result: Any = self.env.unwrapped.reset(seed=0)
        except (Exception, SystemExit):
            return False
        return not (isinstance(result, tuple) and len(result) == 2 and _is_info(result[1]))

    def may_be_random(self) -> bool:
        """Return whether the env has drawn a random number, or has a generator of its own."""
        now = self._draws()
        return self._has_drawn or now not in (self._undrawn, [*self._undrawn[:3], None])

    def _draws(self) -> list[Any]:
        """Return the state of the global generators and the env's, or `self` for any other."""
        own = [value for value in sharing.held_by(self.env) if isinstance(value, GENERATORS)]
        usual = vars(self.env.unwrapped).get("_np_random")
        others = [self for generator in own if generator is not usual]
        legacy: Any = np.random.get_state()
        return [
            hash(random.getstate()),
            hash(legacy[1].tobytes() + torch.get_rng_state().numpy().tobytes()),
            legacy[2:],
            usual and usual.bit_generator.state,
            *others,
        ]

    # A vector env reaches these for `run.envs`, even in another process.

    def has_users_attribute(self, name: str) -> bool:
        """Return whether the env or one of the user's wrappers has the attribute."""
        return self.env.has_wrapper_attr(name)

    def users_attribute(self, name: str) -> Any:
        """Return that attribute."""
        return self.env.get_wrapper_attr(name)

    def users_call(self, name: str, arguments: Any, options: dict[str, Any]) -> Any:
        """Call it, if it is a method."""
        found = self.users_attribute(name)
        return found(*arguments, **options) if callable(found) else found

    assignment = property(lambda self: None, lambda self, pair: self.env.set_wrapper_attr(*pair))

    def call_normalizers(self, method: str, *arguments: Any) -> Any:
        """Let a vector env reach `Normalizers`, even in another process."""
        return getattr(self._normalizers, method)(*arguments)

    @property
    def history_to_follow(self) -> None:
        """Set through the vector env, which can give each copy a value of its own."""

    @history_to_follow.setter
    def history_to_follow(self, history: dict[str, Any]) -> None:
        self._normalizers.follow(history)

    def close(self) -> None:
        """Leave the env as it was found, and close it unless it is the caller's."""
        self._undo.close()
        if self.closes_env:
            self.env.close()


def _five_values(result: Any) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == 5 and _is_info(result[4])):
        raise EnvError(f"it returned {short(result)}, not five values. {OLD_API}")
    return result


def _is_info(info: Any) -> bool:
    return type(info) is dict or info is None or hasattr(info, "items")


def can_send(value: Any) -> bool:
    """Return whether a worker's pipe takes it."""
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True
