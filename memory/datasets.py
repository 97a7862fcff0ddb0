"""Conversion to and from Minari, the Farama Foundation's format for offline datasets."""

import json
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from .batch import Batch
from .nest import Nest, map_leaves, take
from .replay import ReplayMemory
from .rows import NONE

if TYPE_CHECKING:
    from minari import MinariDataset

Source: TypeAlias = "MinariDataset | str | os.PathLike[str]"  # A dataset, its id or its folder.


def _minari() -> ModuleType:
    try:
        import minari
    except ModuleNotFoundError:
        raise ModuleNotFoundError("Minari datasets need: pip install 'relive-rl[minari]'") from None
    return minari


def save_minari(
    memory: ReplayMemory, dataset_id: str, env: gym.Env | gym.vector.VectorEnv, **details: Any
) -> "MinariDataset":
    """Write the memory as a local Minari dataset, and return that dataset.

    An episode that the memory holds only a part of is marked as truncated.

    Args:
        memory: The `ReplayMemory` to write.
        dataset_id: The dataset's id, such as "cartpole/demos-v0".
        env: The captured env, which gives the spaces and the spec for `recover_environment`.
        **details: They go to Minari, such as `author`.

    Examples:
        >>> import gymnasium as gym
        >>> from relive.wrappers import capture
        >>> memory = ReplayMemory(100)
        >>> env = capture(gym.make("CartPole-v1"), memory)
        >>> _ = env.reset(seed=0), env.step(0)
        >>> save_minari(memory, "cartpole/one-step-v0", env).total_steps
        1
    """
    minari = _minari()
    if not len(memory):
        raise ValueError("the memory is empty, so there is no dataset to write")
    prefix = "single_" if hasattr(env, "single_action_space") else ""
    spaces = {name: getattr(env, prefix + name) for name in ("observation_space", "action_space")}
    first = memory.transitions(0, 1)
    if first.action is None or take(first.obs, 0) not in spaces["observation_space"]:
        raise ValueError("the memory was not filled by this env. Pass the env that capture gave.")
    # Minari's default is to store images as JPEG, which changes them.
    dataset = minari.create_dataset_from_buffers(
        dataset_id, [], env=_described(env), jpeg_encoding=False, **spaces, **details
    )
    try:
        for number, (steps,) in enumerate(episodes(memory, len(memory))):
            dataset.update_dataset_from_buffer([_as_episode(number, steps)])
    except BaseException:
        # Half a dataset would pass for a whole one, and keep its id from being used again.
        shutil.rmtree(Path(dataset.storage.data_path).parent)
        raise
    return minari.load_dataset(dataset_id)


def _described(env: gym.Env | gym.vector.VectorEnv) -> gym.Env | None:
    """Return a stand-in with the spec of one env. Given a bare spec, Minari would make the env."""
    while isinstance(env, gym.vector.VectorWrapper) and not hasattr(type(env), "single_spec"):
        env = env.env
    spec = env.spec if isinstance(env, gym.Env) else getattr(env, "single_spec", None)
    if problem := _why_unusable(spec):
        warnings.warn(
            f"The dataset's recover_environment() will not work, because {problem}. Its episodes "
            "are not affected.",
            stacklevel=3,
        )
        return None
    described: gym.Env = gym.Env()
    described.spec = spec
    return described


def _why_unusable(spec: EnvSpec | None) -> str:
    if spec is None:
        return "gymnasium.make cannot build one copy of this env"
    for wrapper in spec.additional_wrappers:
        if wrapper.kwargs is None:
            return f"the wrapper {wrapper.name} does not record its arguments"
    try:
        spec.to_json()
    except (TypeError, ValueError) as error:
        return f"the env's arguments cannot be written as JSON ({error})"
    parts: list[EnvSpec | WrapperSpec] = [spec, *spec.additional_wrappers]
    for part in parts:  # A dataset is made to be shared.
        is_gymnasiums = str(part.entry_point).startswith("gymnasium.")
        if any(os.path.isabs(text) or not is_gymnasiums for text in texts_in(part.kwargs)):
            return f"an argument of {part.name} is a path or text, which may be private"
    return ""


def texts_in(value: object) -> list[str]:
    """Return the strings among some arguments, at any depth."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [text for part in parts for text in texts_in(part)]
    return [value] if isinstance(value, str) else []


def _as_episode(number: int, steps: Batch) -> Any:
    from minari.data_collector import EpisodeBuffer

    def with_first(first: np.ndarray, following: np.ndarray) -> np.ndarray:
        return np.concatenate([first[:1], following])

    # Minari has an info for the reset too. A step's own columns get zeros there.
    infos = map_leaves(lambda column: with_first(np.zeros_like(column), column), steps.extras)
    for key, following in steps.next_extras.items():
        infos[key] = map_leaves(with_first, steps.extras.get(key, following), following)
    steps.truncated[-1] |= not steps.terminated[-1]
    return EpisodeBuffer(
        id=number,
        observations=map_leaves(with_first, steps.obs, steps.next_obs),
        actions=steps.action,
        rewards=steps.reward.tolist(),
        terminations=steps.terminated.tolist(),
        truncations=steps.truncated.tolist(),
        infos=infos,
    )


def load_minari(
    dataset: Source,
    memory: ReplayMemory,
    *,
    info_keys: Sequence[str] = (),
    state_keys: Sequence[str] = (),
) -> ReplayMemory:
    """Add the episodes of a Minari dataset to a memory, and return that memory.

    The parts of an observation that are not arrays, such as text, are left out with a warning.

    Args:
        dataset: A `MinariDataset`, the id of a local one, or its folder.
        memory: The `ReplayMemory` to fill.
        info_keys: Entries of each step's `info` to keep, as for `capture`.
        state_keys: Entries of `info` that describe a state, as for `capture`.

    Examples:
        >>> import gymnasium as gym
        >>> from relive.wrappers import capture
        >>> played = ReplayMemory(100)
        >>> env = capture(gym.make("CartPole-v1"), played)
        >>> _ = env.reset(seed=0), env.step(0), save_minari(played, "cartpole/demo-v0", env)
        >>> len(load_minari("cartpole/demo-v0", ReplayMemory(100)))
        1
    """
    stream = object()
    dataset = _open(dataset)
    _warn_of_text(dataset.observation_space)
    for episode in dataset.iterate_episodes():
        obs = _without_text(dataset.observation_space, episode.observations)
        infos = episode.infos or {}
        if missing := [key for key in (*info_keys, *state_keys) if key not in infos]:
            raise ValueError(f"the dataset's infos have no {missing[0]!r}, only {list(infos)}")
        now = np.s_[: len(episode)]
        then = np.s_[-len(episode) :]
        extras = {key: take(infos[key], then) for key in info_keys}
        extras |= {key: take(infos[key], now) for key in state_keys}
        memory.add_batch(
            take(obs, now), episode.actions, episode.rewards,
            take(obs, then), episode.terminations, episode.truncations,
            rows="consecutive", stream=stream, extras=extras,
            next_extras={key: take(infos[key], then) for key in state_keys},
        )  # fmt: skip
        memory.end_episode(stream)
    return memory


def spaces_of(dataset: Source) -> tuple[gym.Space, gym.Space]:
    """Return a dataset's observation space and action space."""
    dataset = _open(dataset)
    return dataset.observation_space, dataset.action_space


def info_keys_of(dataset: Source) -> list[str]:
    """Return the entries of `info` that a dataset's first episode has."""
    first = next(iter(_open(dataset).iterate_episodes()), None)
    return list(first.infos or ()) if first is not None else []


def steps_in(dataset: Source) -> int:
    """Return a dataset's number of transitions."""
    return int(_open(dataset).total_steps)


def _parts(space: gym.Space) -> dict[Any, gym.Space] | None:
    """Return the parts of a Dict or a Tuple space, by key or position."""
    if isinstance(space, gym.spaces.Tuple):
        return dict(enumerate(space))
    return dict(space) if isinstance(space, gym.spaces.Dict) else None


def _has_arrays(space: gym.Space) -> bool:
    parts = _parts(space)
    return space.shape is not None if parts is None else any(map(_has_arrays, parts.values()))


def _text_in(space: gym.Space, name: str) -> list[str]:
    """Return the paths of the parts that have no fixed shape."""
    parts = _parts(space)
    if parts is None:
        return [] if _has_arrays(space) else [name]
    return [path for key, part in parts.items() for path in _text_in(part, f"{name}[{key!r}]")]


def _warn_of_text(space: gym.Space) -> None:
    if not _has_arrays(space):
        raise ValueError(
            f"the dataset's observations, {space}, hold no array. Encode them as arrays, and add "
            "them with memory.add_batch."
        )
    if left_out := _text_in(space, "obs"):
        message = f"The memory will not hold {', '.join(left_out)}: only arrays can be stored."
        warnings.warn(message, stacklevel=3)


def _without_text(space: gym.Space, obs: Nest) -> Nest:
    parts = _parts(space)
    if parts is None:
        return obs
    kept = {key: _without_text(part, obs[key]) for key, part in parts.items() if _has_arrays(part)}
    return kept if isinstance(space, gym.spaces.Dict) else tuple(kept.values())


def _open(dataset: Source) -> "MinariDataset":
    if not isinstance(dataset, str | os.PathLike):
        return dataset
    path = Path(dataset)
    places = [path / "data", path, path.parent] if path.exists() else []
    try:
        minari = _minari()
    except ModuleNotFoundError as error:
        raise ValueError(f"{dataset} is no saved memory and no run. {error}") from None
    places.append(Path(minari.storage.get_dataset_path(os.fspath(dataset)), "data"))
    data = next((place for place in places if (place / "metadata.json").is_file()), None)
    if data is None:
        raise ValueError(f"{dataset} is no file, and no local Minari dataset")
    metadata = json.loads((data / "metadata.json").read_bytes())
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ValueError(
            f"{data} does not record its spaces, so Minari would run the code that it names to "
            "find them. If you trust it, open it with Minari and pass the dataset to load_minari."
        )
    return minari.MinariDataset(data)


def episodes(memory: ReplayMemory, chunk: int) -> Iterator[Iterator[Batch]]:
    """Yield each run of linked steps, oldest first, in batches of at most `chunk` steps.

    Do not add to the memory meanwhile.
    """
    return (parts for _, parts in sized_episodes(memory, chunk))


def sized_episodes(memory: ReplayMemory, chunk: int) -> Iterator[tuple[int, Iterator[Batch]]]:
    """Yield what `episodes` does, each with its number of steps."""
    rows = memory.rows
    store = memory.store
    if store is None:
        return
    slots = rows.all_slots()
    links = rows.table["next"][slots]
    for first in slots[~np.isin(rows.keys[slots], links)].tolist():
        run = [first]
        while (key := int(rows.table["next"][run[-1]])) != NONE and rows.holds(key):
            run.append(key % rows.capacity)
        parts = np.split(np.array(run), range(chunk, len(run), chunk))
        yield len(run), (store.read(p, np.ones(len(p), np.float32), 1, memory.gamma) for p in parts)
