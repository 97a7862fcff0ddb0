from pathlib import Path

import pytest
from gymnasium import spaces

from relive.agents import DQN, model_file
from relive.configs import AgentConfig


def test_no_flipped_bit_in_the_header_gives_another_model():
    DQN(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), AgentConfig(hidden=()), seed=0).save("model")
    data = Path("model").read_bytes()
    original = model_file.read("model")
    refused = 0
    for position in range(8 + int.from_bytes(data[:8], "little")):
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 7
        Path("damaged").write_bytes(damaged)
        try:
            model = model_file.read("damaged")
        except ValueError:
            refused += 1
        else:
            assert model[1:] == original[1:] and list(model.weights) == list(original.weights)
    assert refused > 1000


@pytest.mark.parametrize(
    "actions",
    [
        spaces.MultiBinary(2),
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.MultiBinary(1)])),
    ],
)
def test_any_discrete_action_space_is_kept(actions):
    DQN(spaces.Discrete(2), actions).save("model")
    assert DQN.load("model").act(0) in actions
