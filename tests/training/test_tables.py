"""Logs as tables, as people save them."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from envs import Count
from gymnasium import spaces
from helpers import filled

from relive.agents import DQN
from relive.memory import ReplayMemory
from relive.training import tables, train
from relive.training.errors import RunError

LOG = """episode,hour,price_0,price_1,action,reward,terminated
a,0,1.5,2,1,0.5,false
b,7,9.5,8,0,1,false
a,1,2.5,3,2,-1.25,true
b,8,8.5,7,1,4,false
"""
SPACE = spaces.Dict(hour=spaces.Discrete(24), price=spaces.Box(0, 10, (2,)))
OFFLINE = {"offline": True, "steps": 2, "quiet": True}
FORMS = {
    "plain": LOG,
    "German": LOG.replace(",", ";").replace(".", ","),
    "tabs and CRLF": LOG.replace(",", "\t").replace("\n", "\r\n"),
    "title, BOM and capitals": "\ufeffMy log, with its reward, of May\n\n" + LOG.upper(),
    "empty rows and spaces": LOG.replace("\n", "\n\n,,,,,,\n").replace(",", ", "),
    "index of pandas": "".join(f"{i or ''},{line}\n" for i, line in enumerate(LOG.splitlines())),
    "an empty column and true minus signs": LOG.replace("\n", ",\n")
    .replace("terminated,", "terminated,notes")
    .replace("-", "\N{MINUS SIGN}"),
    "quotes": "\n".join(",".join(f'"{c}"' for c in line.split(",")) for line in LOG.splitlines()),
}


def steps_of(text, name="log.csv"):
    Path(name).write_bytes(text.encode())
    return tables.read(name).steps(SPACE, spaces.Discrete(3), "action_mask")


@pytest.mark.parametrize("form", FORMS)
def test_a_table_gives_its_transitions_however_it_was_saved(form):
    steps = steps_of(FORMS[form])
    assert (steps.obs["hour"].tolist(), steps.next_obs["hour"].tolist()) == ([0, 1, 7], [1, 1, 8])
    assert steps.obs["price"].tolist() == [[1.5, 2], [2.5, 3], [9.5, 8]]
    assert (steps.action.tolist(), steps.reward.tolist()) == ([1, 2, 0], [0.5, -1.25, 1])
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("9.5", "n/a", "row 3, column 'price_0' holds 'n/a'"),
        ("9.5", "NaN", "row 3, column 'price_0' holds 'NaN'"),
        ("\na,1,2.5", "\n\n\na,1,", "row 6, column 'price_0' is empty"),
        ("2,1,0.5", "2,3,0.5", "row 2, column 'action' holds '3', which is not in Discrete"),
        ("1,0.5", "1,", "row 2, column 'reward' is empty"),
        ("-1.25", '"1,250"', "row 4, column 'reward' holds '1,250', which is ambiguous"),
        ("b,7,", "b,7,,,", "row 3 has 9 cells"),
        ("hour", "time", "no column 'hour'"),
        ("reward", "profit", "no header"),
    ],
)
def test_a_bad_cell_is_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        steps_of(LOG.replace(old, new, 1))


def test_parquet_alone_gives_the_spaces_and_no_flags_mean_that_episodes_terminate():
    Path("log.csv").write_text(LOG)
    table = pyarrow.csv.read_csv("log.csv").drop_columns("terminated")
    pyarrow.parquet.write_table(table, "log.parquet")
    result = train(preload="log.parquet", **OFFLINE)
    assert result.memory.transitions().terminated.tolist() == [0, 1, 0, 1]
    assert result.agent.action_space == spaces.Discrete(3)
    assert result.agent.observation_space["price"].shape == (2,)


def test_a_model_gives_the_spaces_and_the_logs_masks_are_kept():
    DQN(spaces.Box(0, 9, (2,)), spaces.Discrete(2)).save("model.safetensors")
    head = "episode,time,obs_1,obs_0,action,action_mask_0,action_mask_1,reward\n"
    Path("log.csv").write_text(head + "0,noon,5,4,1,0,1,1\n0,dusk,7,6,0,1,0,2")
    rows = train(preload="log.csv", init_from="model.safetensors", **OFFLINE).memory.transitions()
    assert rows.obs.tolist() == [[4, 5], [6, 7]]
    assert rows.extras["action_mask"].tolist() == [[0, 1], [1, 0]]


def test_most_of_a_log_is_learned_from_and_a_nan_is_named():
    memory = filled(Count(50), 50, capacity=1_000)
    memory.add_batch(np.arange(950), np.zeros(950, int), 0, np.arange(1, 951), rows="consecutive")
    memory.save("log.relive")
    assert len(train(preload="log.relive", **OFFLINE).memory) == 1_000
    memory, obs = ReplayMemory(9), np.float32([[0], [1], [np.nan], [3]])
    memory.add_batch(obs[:-1], np.arange(3), 0, obs[1:], rows="consecutive")
    memory.save("log.relive")
    with pytest.raises(RunError, match="row [12] holds NaN"):
        train(preload="log.relive", **OFFLINE)


def test_the_masks_of_a_minari_dataset_are_kept():
    from relive.memory.datasets import save_minari
    from relive.wrappers import capture

    env = capture(gym.make("Taxi-v4"), memory := ReplayMemory(99), state_keys=["action_mask"])
    env.reset(seed=0)
    for _ in range(5):
        env.step(0)
    save_minari(memory, "taxi/log-v0", env)
    assert "action_mask" in train(preload="taxi/log-v0", **OFFLINE).memory.sample(1).next_extras


def test_columns_are_matched_in_the_files_order_and_never_guessed():
    def steps(columns, cells, size):
        Path("t.csv").write_text(f"episode,reward,{columns}\n" + f"0,1,{cells}\n" * bool(cells))
        box = spaces.Box(-1, 1, (2,))
        return tables.read("t.csv").steps(spaces.Box(0, 9, (size,)), box, "action_mask")

    acts = "action_steer,action_gas"
    assert steps(f"x,{acts}", "3,-1,0.5", 1).action.tolist() == [[-1, 0.5]]
    with pytest.raises(ValueError, match="step, obs_0, obs_1 do not fit"):
        steps(f"step,obs_0,obs_1,{acts}", "1,2,3,0,0", 3)
    with pytest.raises(ValueError, match="'action_steer' holds '500', which is not in Box"):
        steps(f"x,{acts}", "3,500,0", 1)
    with pytest.raises(ValueError, match="no rows"):
        steps(f"x,{acts}", "", 1)


def test_numbered_columns_are_an_array_only_if_they_count_from_zero():
    Path("t.csv").write_text("episode,price,price_24,x_1,x_0,action,reward\n0,1,2,3,4,1,0")
    obs = train(preload="t.csv", **OFFLINE).memory.transitions().obs
    assert {key: part[0].tolist() for key, part in obs.items()} == {
        "price": [1], "price_24": [2], "x": [4, 3]
    }  # fmt: skip


def test_a_log_is_normalised_as_the_models_env_was():
    wrappers = ["gymnasium.wrappers:NormalizeObservation"]
    first = train("CartPole-v1", "general", wrappers=wrappers, steps=200, eval_episodes=1)
    (known,) = first.agent.env_setup["statistics"]
    Path("t.csv").write_text("episode,a,b,c,d,action,reward\n0,1,1,1,1,0,1")
    result = train(preload="t.csv", init_from=first.folder, **OFFLINE)
    expected = (1 - np.array(known["mean"])) / np.sqrt(known["var"])
    assert result.memory.transitions().obs[0] == pytest.approx(expected, 1e-3)
    raw = np.ones(4, np.float32)
    result.policy(raw)
    assert result.agent.env_setup["statistics"][0]["mean"] == pytest.approx(known["mean"])
