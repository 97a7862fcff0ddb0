"""Makes the tables and the plot of docs/results.md from docs/results.csv.

python benchmarks/results_page.py [DIR ...]

The runs under each DIR are added to the table first.
"""

import sys
from pathlib import Path

from relive.training.studies import pictures, report, scores, tables

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- Made by benchmarks/results_page.py -->\n", "<!-- End -->\n"


def page() -> str:
    before, _, rest = (DOCS / "results.md").read_text("utf-8").partition(START)
    made = tables.all_tables(scores.read_table(DOCS / "results.csv")).values()
    text = "\n".join(map(report.as_markdown, made)).replace("nothing published matches", "")
    return before + START + text + END + rest.partition(END)[2]


if __name__ == "__main__":
    for root in sys.argv[1:]:
        scores.add_to_table(scores.collect(Path(root)), DOCS / "results.csv")
    (DOCS / "results.md").write_text(page(), "utf-8")
    picture = pictures.draw_together(scores.read_table(DOCS / "results.csv"))
    (DOCS / "images/results.png").write_bytes(picture.as_png())
