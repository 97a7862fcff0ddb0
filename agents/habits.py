"""Errors for habits from other libraries that would otherwise do nothing here."""

from typing import Any, TypeVar

from ..configs import synonyms
from ..configs.schema import FIELDS

Method = TypeVar("Method")
TO_TRAIN = "To train on an env, call relive.training.train(env, steps=...)."
TO_EXPLORE = (
    "Pass it to each call, as in agent.act(obs, epsilon=0.1). In a run, set epsilon_start and "
    "epsilon_end."
)
OUR_WAY = {
    "predict": "Call agent.act(obs), which returns only the action.",
    "load": "Loading makes a new agent, so write agent = DQN.load(path).",
    "set_env": TO_TRAIN,
    "train": TO_TRAIN,
    "policy": "The network is agent.online.",
    "q_net": "The network is agent.online.",
    "q_net_target": "The target network is agent.target.",
    "replay_buffer": "The memory is run.memory in a callback, and result.memory after a run.",
    "set_parameters": "Use agent = DQN.load(path), or train(init_from=path).",
    "lr_schedule": "Set agent.learning_rate, or learning_rate_end and learning_rate_steps.",
    "lr": "Set agent.learning_rate.",
    "learning_rate": "Set agent.learning_rate.",
    "epsilon": TO_EXPLORE,
    "eps": TO_EXPLORE,
    "exploration_rate": TO_EXPLORE,
    "exploration_schedule": TO_EXPLORE,
}


def refuse_setting(owner: str, name: str) -> None:
    """Raise if `name` looks like a setting, which no assignment to `owner` would change."""
    setting = name if name in FIELDS else synonyms.find(name)[0]
    if name in OUR_WAY or (setting and not name.startswith("_")):
        way = OUR_WAY.get(name, f"Give {setting} as a setting, as in train({setting}=...).")
        raise AttributeError(f"setting {owner}.{name} would change nothing. {way}")


def no_such_attribute(owner: object, name: str) -> AttributeError:
    """Return the error for a missing attribute, with our way if the name is another library's."""
    return AttributeError(
        f"{type(owner).__name__} has no {name!r}. {OUR_WAY.get(name, '')}".strip()
    )


class _OnlyOnTheClass:
    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is not None:
            raise AttributeError
        return self._method.__get__(None, owner)


def only_on_the_class(method: Method) -> Method:
    """Hide a class method from instances, where a caller would expect it to work in place."""
    return _OnlyOnTheClass(method)  # type: ignore[return-value]
