"""What earlier releases stored, converted to today's form. Nothing else in a run knows of it."""

import zipfile
from pathlib import Path
from typing import Any

# Runs of release 1 did not record their nearest preset, so they are named after these, and a later
# preset renames none of them.
FIRST_PRESETS = (
    "atari", "cartpole", "cleanrl-atari", "cleanrl-cartpole", "der", "dopamine", "double",
    "dueling", "general", "minatar", "nature", "pong-fast", "prioritized", "rainbow",
    "sb3-acrobot", "sb3-atari", "sb3-cartpole", "sb3-lunarlander", "sb3-mountaincar",
)  # fmt: skip

# The values that a preset had in an earlier release, where they differ from today's.
EARLIER_PRESETS: dict[str, dict[str, Any]] = {
    "atari": {
        "n_step": 4,
        "augment_shift": 0,
        "double": True,
        "frame_differences": 0,
        "muon": False,
        "learning_rate": 5e-4,
        "learning_rate_end": 0.0,
        "learning_rate_steps": 0,
        "weight_decay": 0.0,
    },
    "general": {
        "automatic": (),
        "capacity": 100_000,
        "n_step": 2,
        "learning_starts": 1_000,
        "updates_per_burst": 1,
        "epsilon_steps": 30_000,
        "epsilon_hold": 1,
        "scaling": False,
        "dueling": False,
        "layer_norm": False,
        "loss": "huber",
        "learning_rate": 7e-4,
        "learning_rate_end": 0.0,
        "learning_rate_steps": 0,
        "max_grad_norm": 10.0,
        "validation_episodes": 50,
    },
    "cql": {"loss": "huber", "scaling": False, "max_grad_norm": 10.0},
    "recurrent": {"loss": "huber", "scaling": False, "max_grad_norm": 10.0},
    "der": {"noise_bias_by_outputs": False, "noise_shared": False, "skip_newest": 0},
}
# What reports call a preset whose scores must not be averaged with those of its earlier values.
RENAMED = {name: f"{name}-v2" for name in ("atari", "general", "cql", "recurrent")}


def lacks_model(folder: Path) -> bool:
    """Return whether it is an interrupted run of release 1, whose agent is in its checkpoint."""
    return (folder / "checkpoint.zip").is_file() and not (folder / "model.safetensors").exists()


def checkpoint_1_to_2(head: dict[str, Any], archive: zipfile.ZipFile) -> dict[str, Any]:
    """Convert one table of counters, and one flat file of the agent's tensors."""
    import safetensors.torch  # A sweep's own process reads this module, and needs no torch.

    tensors = safetensors.torch.load(archive.read("agent.safetensors"))
    best = archive.read("best.safetensors")
    counters = head["counters"]

    def group(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    validation = {name: counters.pop(name) for name in ("validated_at", "best_return", "best_step")}
    validation["recent_returns"] = counters.pop("recent_returns", [])  # Early files have none.
    validation["best_weights"] = safetensors.torch.load(best) if best else {}
    validation["best_statistics"] = None
    steps = tensors["optimizer.steps"]
    return {
        "seconds": counters.pop("seconds"),
        "counters": counters,
        "agent": {
            "online": group("online."),
            "target": group("target."),
            # By the parameter's place among the trainable ones: see `completed_agent`.
            "optimizer": [
                {"mean": tensors[f"means.{i}"], "square": tensors[f"squares.{i}"], "steps": steps}
                for i in range(len(group("means.")))
            ],
            "generator": head["agent_generator"],
        },
        "torch": {"cpu": tensors["torch_generator"], "cuda": tensors.get("cuda_generator")},
        "source": {},
        "loop": {},
        "player": head["player"] | {"statistics": None, "may_swallow_fire": True},
        "callbacks": {"Metrics": {"bytes": head["metrics_bytes"]}, "Validation": validation},
    }


def checkpoint_2_to_3(state: dict[str, Any]) -> dict[str, Any]:
    """Give fixed keys to the callbacks, which went by class, and to the nested samplers."""
    source, callbacks = state.pop("source"), state.pop("callbacks")
    transforms = []
    if "inner" in source:
        transforms, source = [{"generator": source["generator"]}], source["inner"]
    has_two = "demonstrations" in source
    return state | {
        "sampler": {
            "demonstrations": source.get("demonstrations"),
            "hindsight": [source["own"], source["shown"]] if has_two else [source],
            "transforms": transforms,
        },
        "player": {"recurrent_state": None, "steering": []} | state["player"],
        "agent": state["agent"] | {"updates": state["counters"]["updates"]},
        "explorer": {},
        "metrics": callbacks["Metrics"],
        "validation": callbacks["Validation"],
        "resets": {"made_at": None},
        "callbacks": callbacks.get("UsersCallbacks", {}),
    }


def completed_agent(state: dict[str, Any], agent: Any) -> dict[str, Any]:
    """Fill in what version 1 did not store about an agent, from one that was built like it."""
    if not isinstance(state["optimizer"], list):
        return state
    trainable = [name for name, tensor in agent.named_parameters().items() if tensor.requires_grad]
    averages = dict(zip(trainable, state["optimizer"], strict=True))
    return agent.state_dict() | state | {"optimizer": averages}
