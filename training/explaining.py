"""`relive explain`: one page that shows what an agent saw, expected and did in three episodes."""

import base64
import csv
import html
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..agents import DQN, Policy
from ..agents.actions import value_of
from ..memory.hindsight import INFO
from ..memory.nest import leaves, take
from . import files, plots
from .envs.player import Player
from .errors import RunError
from .evaluation import Evaluator
from .studies.score_table import as_text
from .tables import column_names
from .video import picture_of

MARK = "<!-- Written by relive explain -->"
CSV_START = "episode,step,"
MOST_NUMBERS = 64  # In a part of an observation that is shown as columns.
MOST_VALUES = 40
OURS = ("episode", "step", "action", "reward", "predicted", "earned")  # Names of columns.
MOST_FRAMES = 200  # Of an episode. A longer one has a frame for every few steps.
MOST_ROWS = 3_000  # On the page. The CSV file has all.
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% } input { width: 100% } p { color: #444; max-width: 60rem }
.steps { display: flex; gap: 1rem; align-items: start } .steps img { width: 18rem }
.steps div { overflow: auto; max-height: 22rem; position: relative }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .15rem .6rem; text-align: right }
th { position: sticky; top: 0; background: #eee }
.taken { font-weight: bold } .now { background: #ffe9a8 }
"""
SCRIPT = """
for (const section of document.querySelectorAll("section")) {
  const slider = section.querySelector("input"), rows = [...section.querySelectorAll("tbody tr")];
  const show = (step, scrolls) => {
    rows.forEach((row, i) => row.classList.toggle("now", i == step));
    const framed = rows.slice(0, step + 1).findLast(row => row.dataset.frame);
    if (framed) section.querySelector(".steps img").src = framed.dataset.frame;
    if (scrolls) section.querySelector(".steps div").scrollTop = rows[step].offsetTop - 120;
    slider.value = step;
  };
  slider.oninput = () => show(+slider.value, true);
  rows.forEach((row, step) => row.onclick = () => show(step, false));
  show(0, false);
}
"""


class Story(NamedTuple):
    """One episode, step by step."""

    title: str
    rows: list[dict[str, Any]]
    frames: dict[int, str]  # JPEG files as data URLs, by step.
    total_reward: float


def explain(agent: DQN, evaluator: Evaluator, folder: Path, info_keys: Sequence[str]) -> list[Path]:
    """Write the page and its steps into a run's folder, and return their paths."""
    summary = files.read_summary(folder) or {}
    seeds, returns = summary.get("eval_seeds"), summary.get("eval_returns")
    if not seeds:
        played = evaluator.score(agent, evaluator.test_seeds(evaluator.config.eval_episodes or 10))
        seeds, returns = [e.seed for e in played], [e.total_reward for e in played]
    order = np.argsort(np.array(returns), kind="stable")
    places = {"worst": order[0], "typical": order[len(order) // 2], "best": order[-1]}
    stories = [_play(agent, evaluator, name, seeds[i], info_keys) for name, i in places.items()]

    page = files.free_path(folder / "explain.html", _may_replace)
    env = html.escape(files.short_name(evaluator.config.env))
    parts = [
        f'{MARK}<!doctype html><html lang="en"><meta charset="utf-8"><title>{env}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{STYLE}</style>',
        f"<h1>What the agent does in {env}</h1><p>These are three of its {len(seeds)} test "
        "episodes. A value is the discounted return that the agent expects after an action, in the "
        "rewards' units. <i>Predicted</i> is the value of the action that it took, and <i>earned"
        f"</i> is the discounted return that followed, with gamma {evaluator.config.gamma:g}. "
        "Where a time limit ends an episode, the agent's last estimate stands for the rest.</p>",
        *map(_section, stories),
        f"<script>{SCRIPT}</script></html>",
    ]
    files.write_text(page, "\n".join(parts))
    rows = [{"episode": story.title} | row for story in stories for row in story.rows]
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    lines: list[Any] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(as_text, line) for line in lines)
    files.write_text(page.with_suffix(".csv"), text.getvalue())
    return [page, page.with_suffix(".csv")]


def _may_replace(page: Path) -> bool:
    starts = {page: MARK, page.with_suffix(".csv"): CSV_START}
    return all(not p.exists() or p.read_bytes().startswith(s.encode()) for p, s in starts.items())


def _play(agent: DQN, evaluator: Evaluator, title: str, seed: int, keys: Sequence[str]) -> Story:
    rows: list[dict[str, Any]] = []
    frames: dict[int, str] = {}
    ended: list[Any] = []
    gap, draws, policy = 1, True, Policy(agent)
    names = agent.actions.names(column_names(agent.action_space, "action"))
    with evaluator.player(agent, np.random.default_rng(seed), 1, [seed]) as player:
        if not player.is_atari:
            player.env.unwrapped.set_attr("keeps_info", True)
        while not ended:
            step = len(rows)
            if len(frames) == MOST_FRAMES:
                gap *= 2
                frames = {at: frame for at, frame in frames.items() if at % gap == 0}
            if draws and step % gap == 0 and step < MOST_ROWS:
                try:
                    frames[step] = _as_url(picture_of(player))
                except RunError:
                    draws = False
            row = {"step": step} | _numbers(player.env.single_observation_space, "obs", player.obs)
            mask = player.mask
            ended = evaluator.step(policy, player)
            rows.append(row | _outcome(policy, player, mask, names, keys))
    # Negamax discounts the opponent's moves too.
    gamma = evaluator.config.gamma ** (2 if evaluator.config.sides == "negamax" else 1)
    following: Any = 0.0 if ended[0].terminated else None
    for row in reversed(rows):
        reward = np.clip(row["reward"], -1, 1) if evaluator.config.clip_rewards else row["reward"]
        is_cut = following is None
        following = row["predicted"] if is_cut else float(reward) + gamma * following
        row["earned"] = following
    return Story(title, rows, frames, ended[0].total_reward)


def _numbers(space: Any, name: str, batch: Any) -> dict[str, Any]:
    """Return the named numbers of a batch's first row, without any large array."""
    names = iter(column_names(space, name))
    shown: dict[str, Any] = {}
    for leaf in leaves(take(batch, 0)):
        own = dict(zip([next(names) for _ in range(leaf.size)], leaf.ravel(), strict=True))
        shown |= own if len(own) <= MOST_NUMBERS else {}
    return {f"obs_{key}" if name == "obs" and key in OURS else key: v for key, v in shown.items()}


def _outcome(
    policy: Policy,
    player: Player,
    mask: Any,
    names: dict[tuple[int, ...], str],
    keys: Sequence[str],
) -> dict[str, Any]:
    agent, (reward, _, _, info) = policy.agent, player.last_outcome
    values, taken = policy.last_values(mask), agent.actions.indices(player.last_actions)
    row = _numbers(agent.action_space, "action", player.last_actions)
    row |= {"reward": reward[0], "predicted": value_of(values, taken)[0], "earned": None}
    row |= {f"value of {name}": values[0][place] for place, name in names.items()}
    own = info if player.is_atari else info.get(INFO, {})
    for key in filter(own.__contains__, keys):
        value = np.ravel(own[key][0])
        row[f"info {key}"] = value.item() if value.size == 1 else str(value)
    return row


def _as_url(picture: Any) -> str:
    picture.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _cell(value: Any) -> str:
    if not isinstance(value, float | np.floating):
        return html.escape(str(value))
    if (number := float(value)) == -np.inf:
        return "illegal"
    return f"{number:,.0f}" if abs(number) >= 1e4 else f"{number:.5g}"


def _section(story: Story) -> str:
    rows = story.rows[:MOST_ROWS]
    names = list(dict.fromkeys(name for row in rows for name in row))
    values = [name for name in names if name.startswith("value of ")]
    names = [name for name in names if name not in values] + values * (len(values) <= MOST_VALUES)
    body = []
    for step, row in enumerate(rows):
        marks = [' class="taken"' * bool(n in values and row[n] == row["predicted"]) for n in names]
        cells = (f"<td{m}>{_cell(row.get(n, ''))}</td>" for m, n in zip(marks, names, strict=True))
        frame = f' data-frame="{story.frames[step]}"' if step in story.frames else ""
        body.append(f"<tr{frame}>{''.join(cells)}</tr>")
    head = "".join(f"<th>{html.escape(name)}</th>" for name in names)
    left_out = len(rows) < len(story.rows) or len(values) > MOST_VALUES
    return (
        f"<section><h2>The {story.title} episode: a return of {story.total_reward:.6g} in "
        f"{len(story.rows):,} steps</h2>{'<p>The CSV file has more.</p>' * left_out}"
        f'<img alt="Returns, rewards and actions" src="data:image/png;base64,{_chart(story)}">'
        f'<input type="range" aria-label="step" max="{len(rows) - 1}"><article class="steps">'
        f"{'<img alt=Frame>' * bool(story.frames)}<div><table><thead><tr>{head}</tr></thead>"
        f"<tbody>{''.join(body)}</tbody></table></div></article></section>"
    )


def _chart(story: Story) -> str:
    actions = [name for name in story.rows[0] if name.startswith("action") and "mask" not in name]
    panels = {"Discounted return": ["predicted", "earned"], "Reward": ["reward"], "Action": actions}
    figure = plots.Picture(figsize=(12, 2.4), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name in names:
            numbers = [row[name] for row in story.rows]
            axes.plot(numbers, label=plots.as_text(name), drawstyle="steps-mid", linewidth=1)
        plots.style(axes, title)
        axes.set_xlabel("step", fontsize=8)
        if 1 < len(names) <= 6:
            axes.legend(fontsize=8)
    return base64.b64encode(figure.as_png()).decode()
