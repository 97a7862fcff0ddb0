"""`relive compare`: whether the difference between runs, or groups of seeds, is real."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...configs.files import as_written
from .. import files
from ..errors import RunError
from ..protocols import protocol_of, short_names
from .tables import number, paired_interval

FEWEST_EPISODES = 5


class Group(NamedTuple):
    """Runs that differ only in their seeds, or one baseline."""

    name: str
    returns: list[dict[int, float]]  # For each seed, by the seed of the test episode.
    test: object  # What says which env it was scored on.
    is_baseline: bool = False


def compare(sources: list[Path]) -> str:
    """Compare each group of runs with the first, and then with their baselines, in words."""
    found = [_groups_in(source) for source in sources]
    groups = [group for own, _ in found for group in own]
    baselines = {group.name: group for _, own in found for group in own}
    pairs = [(other, groups[0]) for other in groups[1:]]
    pairs += [(group, baseline) for baseline in baselines.values() for group in groups]
    if not pairs:
        raise RunError(f"{sources[0]} has one setting and no baseline. Name other runs beside it.")
    return "\n\n".join(_in_words(*pair) for pair in pairs)


def _groups_in(source: Path) -> tuple[list[Group], list[Group]]:
    """Return a group for each setting of the finished runs in a folder, and for each baseline."""
    groups: dict[str, dict[int, dict[int, float]]] = {}
    tests, baselines = {}, {}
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
        tests[name] = test = scored["env"], scored["env_kwargs"]
        returns = dict(zip(seeds, summary["eval_returns"], strict=True))
        groups.setdefault(name, {})[config.seed] = returns  # A seed that was run twice counts once.
        for label, own in summary["baseline_returns"].items():
            baselines[label] = Group(label, [dict(zip(seeds, own, strict=True))], test, True)
    if not groups:
        raise RunError(f"there is no finished run in {source}")
    names = short_names({name: name for name in groups})[1]
    return [
        Group(
            f"{source} {name if len(groups) > 1 else ''}".strip(),
            [*groups[key].values()],
            tests[key],
        )
        for key, name in names.items()
    ], list(baselines.values())


def _in_words(one: Group, other: Group) -> str:
    if one.test != other.test:
        raise RunError(
            f"{one.name} was scored on {one.test}, and {other.name} on {other.test}. Score them "
            "on one env, with: relive train --resume RUN --test-env ENV --test-env-kwargs TABLE"
        )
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
    better, worse = (one, other) if low > 0 else (other, one)
    is_clear = low > 0 or high < 0
    if any(len(group.returns) == 1 and not group.is_baseline for group in (one, other)):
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
