"""`relive compare`: whether the difference between runs, or groups of seeds, is real."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...configs.files import as_written
from ...configs.privacy import NAMELESS
from .. import files
from ..errors import RunError
from ..protocols import protocol_of, short_names
from .tables import number, paired_interval

FEWEST_EPISODES = 5
TEST_SETTINGS = ("env", "env_kwargs", "max_episode_steps", "eval_max_steps")


class Group(NamedTuple):
    """Runs that differ only in their seeds, or one baseline."""

    name: str
    returns: list[dict[int, float]]  # For each seed, by the seed of the test episode.
    test: dict[str, Any]  # The settings that say which env it was scored on.
    baselines: dict[str, dict[int, float]]  # By name, and then by the seed of the episode.
    is_baseline: bool = False


def compare(sources: list[Path]) -> str:
    """Compare each group of runs with the first, and then with its baselines, in words."""
    groups = [group for source in sources for group in _groups_in(source)]
    pairs = [(other, groups[0]) for other in groups[1:]]
    pairs += [
        (group, Group(name, [returns], group.test, {}, is_baseline=True))
        for group in groups
        for name, returns in group.baselines.items()
    ]
    if not pairs:
        raise RunError(f"{sources[0]} has one setting and no baseline. Name other runs beside it.")
    return "\n\n".join(_in_words(*pair) for pair in pairs)


def _groups_in(source: Path) -> list[Group]:
    """Return a group for each setting of the finished runs in a folder."""
    groups: dict[str, Group] = {}
    counted: dict[tuple[str, int], dict[int, float]] = {}
    for folder in sorted(path.parent for path in source.rglob(files.CONFIG)):
        config, summary = files.read_config(folder), files.read_summary(folder)
        if not (summary and files.is_finished(summary, config)):
            continue
        if not summary.get("eval_seeds"):
            raise RunError(
                f"{folder} records no test episodes. Score it again, with: relive train --resume "
                f"{folder} --test-seed 0 --eval-episodes 100"
            )
        name = f"{protocol_of(config)} steps={config.steps} env={config.env!r}".replace("'", '"')
        seeds, scored = summary["eval_seeds"], as_written(config.for_test())
        test = {key: scored[key] for key in TEST_SETTINGS}
        group = groups.setdefault(name, Group(name, [], test, {}))
        _require_one_test(group._replace(name=f"another run in {source}"), str(folder), test)
        returns = dict(zip(seeds, summary["eval_returns"], strict=True))
        first = counted.setdefault((name, config.seed), returns)
        if first is returns:  # A seed that was run twice counts once.
            group.returns.append(returns)
        elif first != returns and test["env"] == NAMELESS:
            raise RunError(
                f"{folder} repeats the settings and seed of another run with other returns, so "
                "they may have had different envs. Name each folder on its own."
            )
        for label, own in summary["baseline_returns"].items():
            group.baselines.setdefault(label, {}).update(zip(seeds, own, strict=True))
    if not groups:
        raise RunError(f"there is no finished run in {source}")
    return [
        groups[key]._replace(name=f"{source} {name if len(groups) > 1 else ''}".strip())
        for key, name in short_names({name: name for name in groups})[1].items()
    ]


def _require_one_test(one: Group, name: str, test: dict[str, Any]) -> None:
    if keys := [key for key in one.test if one.test[key] != test.get(key)]:
        raise RunError(
            f"{one.name} and {name} were scored on different envs: the {keys[0]} is "
            f"{one.test[keys[0]]} in one, and {test.get(keys[0])} in the other. Score them on one "
            "env, with: relive train --resume RUN --test-env ENV --test-env-kwargs TABLE"
        )


def _in_words(one: Group, other: Group) -> str:
    _require_one_test(one, other.name, other.test)
    episodes = sorted(set.intersection(*map(set, one.returns + other.returns)))
    if len(episodes) < FEWEST_EPISODES:
        raise RunError(
            f"{one.name} and {other.name} share {len(episodes)} test episodes, which is too few. "
            "Score each again, with: relive train --resume RUN --test-seed 0 --eval-episodes 100"
        )
    a, b = (np.array([[run[seed] for seed in episodes] for run in g.returns]) for g in (one, other))
    low, high = paired_interval(a, b)
    lines = [
        f"{group.name}: {number(own.mean())}"
        + ("" if group.is_baseline else f", from {len(own)} seed{'s' * (len(own) > 1)}")
        for group, own in ((one, a), (other, b))
    ]
    lines.append(
        f"The difference is {number(a.mean() - b.mean())}, with a 95% interval from {number(low)} "
        f"to {number(high)}, on {len(episodes)} common episodes."
    )
    if one.test["env"] == NAMELESS and not other.is_baseline:
        lines.append("Their envs have no name, so all this holds only if they were the same env.")
    better, worse = (one, other) if low > 0 else (other, one)
    is_clear = low > 0 or high < 0
    if other.is_baseline and len(a) == 1 and is_clear:
        lines.append(
            f"For this one agent, {better.name} is clearly ahead. Another seed may do otherwise."
        )
    elif any(len(group.returns) == 1 and not group.is_baseline for group in (one, other)):
        lead = f"On these episodes {better.name} is ahead, but one" if is_clear else "One"
        lines.append(
            f"{lead} seed cannot decide between settings: that interval leaves out how a setting "
            "varies from seed to seed. Train at least three seeds of each."
        )
    elif is_clear:
        lines.append(f"The evidence decides: {better.name} is better than {worse.name}.")
    else:
        lines.append("The evidence does not decide. More seeds or episodes would narrow it.")
    return "\n".join(lines)
