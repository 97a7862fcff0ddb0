"""Every code block of the manual runs, in the order of its page, and the made pages are fresh."""

import dataclasses
import doctest
import importlib
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat
import numpy as np
import pytest
from helpers import PACKAGES, ROOT, metrics, relive, summary
from nbclient import NotebookClient

from relive.training import cli, train, trainer
from relive.training.studies import sweep, sweep_folder

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', re.S | re.M)
INSTALLING = ("pip ", "python3 -m venv ", "ruff ")  # .ci/run does what these lines do.
# The most that a shortened run has of each.
SHORT = {"steps": 96, "learning_starts": 88, "capacity": 10_000, "actors": 2, "threads": 1}
SHORT |= {
    "num_envs": 2,
    "eval_episodes": 1,
    "eval_envs": 1,
    "eval_max_steps": 10,
    "held_out_states": 4,
}
TUTORIAL_RUN = "runs/parking"  # It alone keeps its length, since its page says what it learns.


def blocks_of(page):
    return BLOCK.findall(page.read_text("utf-8"))


@pytest.fixture
def in_a_clone(monkeypatch):
    for name in ("examples", "train.py"):
        Path(name).symlink_to(ROOT / name)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "argv", sys.argv)


@pytest.fixture
def shortened(monkeypatch, teams):
    """A run takes a few steps, and a sweep makes only its first run, in this process."""

    def briefly(settle):
        def config_for(*arguments):
            config = settle(*arguments)
            less = {name: min(getattr(config, name) or most, most) for name, most in SHORT.items()}
            less["automatic"] = ()
            less["actors"] = min(config.actors, SHORT["actors"])
            less["eval_episodes"] = min(config.eval_episodes, 1)
            less["learning_starts"] = min(config.learning_starts, SHORT["learning_starts"])
            return config if config.out == TUTORIAL_RUN else dataclasses.replace(config, **less)

        return config_for

    def first_job(jobs, root, *_):
        name = jobs[0].name
        train(preset=sweep_folder.planned(root, name, "toml"), out=root / name)
        yield jobs[0], ""

    for name in ("for_new_run", "for_resumed_run"):
        monkeypatch.setattr(trainer.settings, name, briefly(getattr(trainer.settings, name)))
    monkeypatch.setattr(sweep, "in_processes", first_job)
    monkeypatch.setattr(sweep, "on_ray", first_job)


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    assert program in ("relive", "python"), line
    try:
        if program == "relive":
            sys.exit(cli.main(arguments))
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as exit:
        assert not exit.code, line


def run_page(page):
    """Returns the names that its Python has defined. A block with a title is a file."""
    names = {"__name__": "__main__"}
    for language, title, code in blocks_of(page):
        if title and (ROOT / title).exists():
            lines = textwrap.dedent(code).splitlines()
            excerpt = r"\s*".join(re.escape(line.strip()) for line in lines)
            assert re.search(excerpt, (ROOT / title).read_text("utf-8")), code
        elif title:
            Path(title).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.splitlines():
                if not line.startswith(INSTALLING):
                    run_command(line)
        else:
            assert language in ("text", ""), f"nothing runs this: {code}"
    return names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page",
    [
        p
        for p in PAGES
        if blocks_of(p) and p.stem not in ("tutorial", "memory", "extending", "deciding")
    ],
    ids=lambda page: page.stem,
)
def test_a_page_runs(page, in_a_clone, shortened):
    if page.stem == "results":
        pytest.importorskip("Box2D")
        pytest.importorskip("minatar")
    run_page(page)


@pytest.mark.filterwarnings("ignore")
def test_the_guide_goes_from_a_run_to_a_service_and_back(
    in_a_clone, workers_in_this_process, capsys
):
    page = (DOCS / "deciding.md").read_text("utf-8").replace("python service.py\n", "")
    page = page.replace("steps = 20_000", "steps = 4_000\neval_episodes = 10\nhidden = [32]")
    page = page.replace("--steps 2000", "--steps 20 --log-every 10")
    before, after = page.split("## Learn from the service's log")
    Path("page.md").write_text(before, "utf-8")
    run_page(Path("page.md"))
    alone = "import sys; sys.modules.update(torch=None, relive=None); import service"
    subprocess.run([sys.executable, "-c", alone], check=True)
    Path("page.md").write_text(after, "utf-8")
    run_page(Path("page.md"))
    first = summary("runs/battery")
    assert first["score"] > first["baselines"]["buy low"] > 0
    assert "gamma=0.99 is better than runs/gammas gamma=0.5" in capsys.readouterr().out
    rewards = np.loadtxt("log.csv", delimiter=",", skiprows=1, usecols=5)
    assert rewards.sum() / 50 == pytest.approx(first["score"], rel=0.25)
    assert summary("runs/tuned")["held_out_loss"] and Path("runs/battery/explain.html").exists()


@pytest.mark.filterwarnings("ignore")
def test_the_tutorial_parks_the_car(in_a_clone, shortened):
    names = run_page(DOCS / "tutorial.md")
    assert summary(TUTORIAL_RUN)["score"] > 0.5 and not summary(TUTORIAL_RUN)["diagnoses"]
    assert names["terminated"] and names["action"] == 0


@pytest.mark.filterwarnings("ignore")
def test_the_memory_page_fills_a_memory():
    assert len(run_page(DOCS / "memory.md")["memory"]) > 0


@pytest.mark.filterwarnings("ignore")
def test_the_extending_page_uses_its_rule_and_its_callback(in_a_clone, shortened):
    run_page(DOCS / "extending.md")
    assert len(runpy.run_path("my.py", run_name="__main__")["returns"]) == 10
    result = train(preset="my.toml")
    assert "Cautious" in result.summary["learning_path"] and "mine" in str(metrics(result.folder))


@pytest.mark.filterwarnings("ignore")
def test_each_switch_in_the_table_of_the_dqn_family_trains(capsys, shortened):
    rows = re.findall(r"\| `(--.*?)` \|", (DOCS / "configuration.md").read_text("utf-8"))
    assert len(rows) > 15
    for flags in rows:
        needs_pictures = re.search("augment|impala|frame|muon", flags)
        env = ["--env=ALE/Pong-v5", "--batch-size=2"] if needs_pictures else []
        assert relive(capsys, "train", *env, *flags.split())[0] == 0, flags


def test_the_notebook_runs_and_shows_its_progress_and_its_plots():
    notebook = nbformat.read(ROOT / "examples/first_run.ipynb", 4)
    NotebookClient(notebook, timeout=120).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "12,000/12,000" in str(outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1


def public_objects():
    for name in re.findall(r"^::: (\S+)", (DOCS / "api.md").read_text("utf-8"), re.M):
        module, _, attribute = name.rpartition(".")
        yield name, getattr(importlib.import_module(module), attribute)


def test_the_reference_has_every_public_name():
    modules = [importlib.import_module(f"relive.{package}") for package in PACKAGES]
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert public <= dict(public_objects()).keys()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "module",
    sorted({each.__module__ for _, each in public_objects()} | {"relive.training.protocols"}),
)
def test_the_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(
        importlib.import_module(module), optionflags=doctest.ELLIPSIS
    )
    assert attempted and not failed


@pytest.mark.parametrize(
    ("page", "maker"),
    [("results.md", "benchmarks/results_page.py"), ("settings.md", "docs/make_settings_page.py")],
)
def test_a_made_page_is_fresh(page, maker):
    assert runpy.run_path(str(ROOT / maker))["page"]() == (DOCS / page).read_text("utf-8")
