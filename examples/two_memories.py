"""Two memories and no env, as in active learning. Everything is added as tensors.

An agent picks which points to label. The set of candidates shrinks, so it is padded to a fixed
size, with a mask that says which rows are real.
"""

import torch

from relive.memory import ReplayMemory

MOST_CANDIDATES, FEATURES = 6, 3
generator = torch.Generator().manual_seed(0)
choices = ReplayMemory(1_000, prioritized=True, seed=0)  # Model and candidate states; no action.
effects = ReplayMemory(1_000, seed=0)  # A model state, an action, and the next model state.


def state(model: torch.Tensor, candidates: torch.Tensor) -> dict[str, torch.Tensor]:
    padded = torch.zeros(MOST_CANDIDATES, FEATURES)
    padded[: len(candidates)] = candidates
    return {
        "model": model,
        "candidates": padded,
        "real": torch.arange(MOST_CANDIDATES) < len(candidates),
    }


for _ in range(10):
    model = torch.zeros(FEATURES, requires_grad=True)
    pool = torch.randn(MOST_CANDIDATES, FEATURES, generator=generator)
    while len(pool) > 2:
        chosen, next_pool = pool[0], pool[1:]
        next_model = model + 0.1 * chosen
        reward, done = next_model.norm() - model.norm(), len(next_pool) == 2
        choices.add(state(model, pool), None, reward, state(next_model, next_pool), done)
        effects.add(model, chosen, reward, next_model, done)
        model, pool = next_model, next_pool

batch = choices.sample(16).to("cpu")
scores = (batch.next_obs["candidates"] @ batch.next_obs["model"][..., None]).squeeze(-1)
best = scores.masked_fill(~batch.next_obs["real"], -torch.inf).amax(dim=1)
choices.update_priorities(batch.key, batch.reward + batch.discount * best)
print(choices, effects, sep="\n")
