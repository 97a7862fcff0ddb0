"""Writes docs/settings.md from configs/schema.py.

python docs/make_settings_page.py
"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from relive.configs import listing
from relive.configs.schema import FIELDS
from relive.training.flags import MAIN

INTRODUCTION = """# Settings

<!-- Made by docs/make_settings_page.py. Edit configs/schema.py, and run that. -->

A setting has the same name in a config file and in `train(...)`. As a flag, it has dashes:
`learning_rate` is `--learning-rate`, and `double = false` is `--no-double`.

The default is that of the preset `general`, which [works some out](untuned.md). Where CartPole or
an Atari game picks another value, that follows. A setting marked with † can change on a resume.
"""
FOR_PAPERS = (
    "skip_newest", "noise_truncated", "noise_bias_by_outputs", "noise_shared", "online_bonus",
    "absolute_errors", "rmsprop_decay", "same_padding", "pixel_offset", "pixel_scale", "init",
    "shared_bias", "encoder_grad_scale", "epsilon_decay", "eval_noise", "score_steps",
    "validation_steps",
)  # fmt: skip


def row(name: str) -> str:
    """One setting's line of the table."""
    field = FIELDS[name]
    mark = " †" if field.metadata["may_change"] else ""
    meaning = field.metadata["help"]
    if get_origin(field.type) is Literal:
        meaning += ": " + ", ".join(f"`{choice}`" for choice in get_args(field.type))
    default = "[Several](untuned.md)" if name == "automatic" else f"`{listing.defaults_of(name)}`"
    return f"| `{name}`{mark} | {default} | {meaning} |\n"


def page() -> str:
    """The whole page, with a table for each group of settings."""
    others = {
        title: [name for name in names if name not in (*MAIN, *FOR_PAPERS)]
        for title, names in listing.settings_by_group().items()
    }
    groups = {"The usual ones": MAIN, **others, "To match a paper": FOR_PAPERS}
    sections = [
        f"## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{''.join(map(row, names))}"
        for title, names in groups.items()
    ]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
