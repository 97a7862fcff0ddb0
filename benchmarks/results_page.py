"""Makes the tables and the plot of docs/results.md from docs/results.csv.

    python benchmarks/results_page.py [DIR ...]

The runs under each DIR are added to the table first. atari_100k.csv has the published mean of each
game: SPR's from Agarwal et al. 2021, as kept in eloialonso/iris, and BBF's from RR8_BBF.csv in
google-research's bigger_better_faster.
"""

import csv
import statistics
import sys
from pathlib import Path

import numpy as np

from relive.training.studies import pictures, published, scores, tables
from relive.training.studies.rows import grouped
from relive.wrappers.atari_pipeline import game_id

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- Made by benchmarks/results_page.py -->\n", "<!-- End -->\n"
BENCHMARK = "atari-100k"
TUNED_ON = ("boxing", "breakout", "qbert")


def markdown(head, lines):
    def line(cells):
        texts = (tables.number(cell) if isinstance(cell, float) else cell or "" for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    return line(head) + "|---" * len(head) + "|\n" + "".join(map(line, lines))


def each_seed(runs):
    return "; ".join(tables.number(run.score) for run in sorted(runs, key=lambda run: run.seed))


def others(rows):
    """Return the rows of every protocol but the benchmark's."""
    return [row for row in rows if row.protocol != BENCHMARK]


def published_scores(rows):
    """Return a table of every protocol but the benchmark's, and the sources that it cites."""
    groups = grouped(others(rows), lambda row: (row.env, row.label or row.protocol, row.steps))
    lines, sources = [], {}
    for (env, name, steps), runs in sorted(groups.items()):
        theirs, source = published.figure(runs[0].protocol, env, steps) or (None, None)
        cited = (
            source and f"{tables.number(theirs)}[^{sources.setdefault(source, len(sources) + 1)}]"
        )
        mean = statistics.fmean(run.score for run in runs)
        lines.append([env, f"`{name}`", f"{steps:,}", each_seed(runs), mean, cited])
    notes = "".join(f"[^{number}]: {source}.\n" for source, number in sources.items())
    return markdown(["Env", "Protocol", "Steps", "Each seed", "Mean", "Published"], lines) + (
        f"\n{notes}"
    )


def atari_100k(rows):
    """Return a table of the games, and their summary over seed 0."""
    lines, normalised, minutes = [], [], []
    with Path(__file__).with_name("atari_100k.csv").open(newline="") as file:
        for rom, *means in list(csv.reader(file))[1:]:
            env = game_id(rom)
            runs = [row for row in rows if (row.protocol, row.env) == (BENCHMARK, env)]
            theirs = [float(published.figure("drq", env, 100_000)[0]), *map(float, means)]
            if first := next((run for run in runs if run.seed == 0), None):
                name = env.removeprefix("ALE/").removesuffix("-v5") + "†" * (rom in TUNED_ON)
                lines.append([name, each_seed(runs), *theirs])
                normalised.append(
                    [published.human_normalised(env, s) for s in (first.score, *theirs)]
                )
                minutes.append(first.seconds / 60)
    summaries = {"Interquartile mean": tables.interquartile_mean, "Median": tables.median}
    for name, statistic in (summaries | {"Mean": np.mean}).items():
        figures = [statistic(games[:, None]) for games in np.array(normalised).T]
        lines.append([f"**{name}**", *(f"{figure:.2f}" for figure in figures)])
    return markdown(["Game", "Ours", "DrQ(ε)", "SPR", "BBF"], lines) + (
        f"\nTraining took {min(minutes):.0f} to {max(minutes):.0f} minutes a game on one core, "
        f"and {statistics.median(minutes):.0f} at the median.\n"
    )


def page() -> str:
    table = scores.read_table(DOCS / "results.csv")
    rows = tables.distinct([row for row in table if row.is_finished])
    first, *parts = (DOCS / "results.md").read_text("utf-8").split(START)
    made = (make(rows) for make in (published_scores, atari_100k))
    pairs = zip(made, parts, strict=True)
    return first + "".join(START + text + END + part.partition(END)[2] for text, part in pairs)


if __name__ == "__main__":
    for root in sys.argv[1:]:
        scores.add_to_table(scores.collect(Path(root)), DOCS / "results.csv")
    (DOCS / "results.md").write_text(page(), "utf-8")
    rows = others(scores.read_table(DOCS / "results.csv"))
    (DOCS / "images/results.png").write_bytes(pictures.draw_together(rows).as_png())
