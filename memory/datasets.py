"""To and from Minari, the Farama Foundation's format for offline datasets."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .batch import Batch
from .episodes import episodes
from .nest import map_leaves, take
from .replay import ReplayMemory


def _minari() -> Any:
    try:
        import minari
    except ModuleNotFoundError:
        raise ModuleNotFoundError("Minari datasets need: pip install 'relive-rl[minari]'") from None
    return minari


def save_minari(memory: ReplayMemory, dataset_id: str, env: Any, **details: Any) -> Any:
    """Write the memory as a local Minari dataset, such as "cartpole/demos-v0", and return it.

    `env` is the captured env, which gives the spaces. `details`, such as `author`, go to Minari.
    An episode that the memory holds only a part of is marked as truncated.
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
        dataset_id, [], jpeg_encoding=False, **spaces, **details
    )
    for number, steps in enumerate(episodes(memory)):
        dataset.update_dataset_from_buffer([_as_episode(number, steps)])
    return minari.load_dataset(dataset_id)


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
    dataset: Any,
    memory: ReplayMemory,
    *,
    info_keys: Sequence[str] = (),
    state_keys: Sequence[str] = (),
) -> ReplayMemory:
    """Add a dataset's episodes to `memory`, and return it.

    `dataset` is a MinariDataset, a local one's id, or its folder. The keys are as in `capture`.
    """
    stream = object()
    for episode in _open(dataset).iterate_episodes():
        infos = episode.infos or {}
        if missing := [key for key in (*info_keys, *state_keys) if key not in infos]:
            raise ValueError(f"the dataset's infos have no {missing[0]!r}, only {list(infos)}")
        now, then = np.s_[: len(episode)], np.s_[-len(episode) :]
        extras = {key: take(infos[key], then) for key in info_keys}
        extras |= {key: take(infos[key], now) for key in state_keys}
        memory.add_batch(
            take(episode.observations, now), episode.actions, episode.rewards,
            take(episode.observations, then), episode.terminations, episode.truncations,
            rows="consecutive", stream=stream, extras=extras,
            next_extras={key: take(infos[key], then) for key in state_keys},
        )  # fmt: skip
        memory.end_episode(stream)
    return memory


def _open(dataset: Any) -> Any:
    if not isinstance(dataset, str | os.PathLike):
        return dataset
    path = Path(dataset)
    for data in (path / "data", path, path.parent):
        if path.exists() and (data / "metadata.json").is_file():
            return _minari().MinariDataset(data)
    try:
        return _minari().load_dataset(os.fspath(dataset))
    except (FileNotFoundError, ValueError, ModuleNotFoundError) as error:
        why = f" ({error})" if isinstance(error, ModuleNotFoundError) else ""
        raise ValueError(f"{dataset} is no file, and no local Minari dataset{why}") from None
