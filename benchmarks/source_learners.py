"""The learners of dqn_zoo, Dopamine and Beyond The Rainbow, behind one interface.

Each class builds its source's own agent with the source's own settings, and replaces only its
replay buffer and its random draws. Each has:

- `weights()`: the online network, as arrays in the order and layout of Relive's parameters.
- `learn(batch)`: one update. It returns the loss, any priorities, and the draws that it used.
- `update_target()`.
"""

import contextlib
import importlib
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from relive.agents.dqn import Noises

ACTIONS = 9
NO_DRAWS = Noises(None, None, None)


def leave_out(*modules):
    """Stand in for modules that a source imports only for its envs and its logs."""
    sys.modules.update({name: mock.MagicMock() for name in modules})


def from_jax(array):
    """Give a kernel or a matrix torch's order of axes."""
    array = np.asarray(array)
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T


def channels_last(stacks):
    return np.moveaxis(stacks, 1, -1)


class Learner:
    settings = {}  # noqa: RUF012  Those in which Relive's agent departs from its preset here.
    rows = 32
    reports_half_squares = False  # As its loss, though it clips their gradient.

    def prepare(self, agent):
        """Take a listed difference out of Relive's agent."""


class Built(Exception):
    """Carries an agent out of its source's `main`."""


class Zoo(Learner):
    def __init__(self, folder, name):
        import dm_env
        import jax
        from absl import flags

        sys.path.insert(0, str(folder / "dqn_zoo"))
        leave_out("dqn_zoo.gym_atari", "snappy")
        script = importlib.import_module(f"dqn_zoo.{name}.run_atari")
        env = script.gym_atari.RandomNoopsEnvironmentWrapper.return_value
        env.action_spec.return_value.num_values = ACTIONS
        env.reset.return_value = dm_env.restart((np.zeros((210, 160, 3), np.uint8), 3))
        flags.FLAGS(["", "--results_csv_path="])

        def stop(agent, *_):
            raise Built(agent)

        try:
            with (
                mock.patch("jax.lib", mock.MagicMock()),
                mock.patch("dqn_zoo.parts.run_loop", stop),
            ):
                script.main([])
        except Built as built:
            self.agent = built.args[0]
        self.jax, self.transition = jax, script.replay_lib.Transition
        self.gamma = flags.FLAGS.additional_discount ** getattr(flags.FLAGS, "n_steps", 1)
        self.is_noisy, self.is_prioritized = name == "rainbow", name in ("rainbow", "prioritized")
        self.reports_half_squares = not self.is_noisy

    def prepare(self, agent):
        if self.is_noisy:  # Its two output layers have no mean bias.
            for stream in (agent.online.advantage, agent.online.value):
                stream[-1].bias.requires_grad_(False)

    def weights(self):
        layers = self.agent._online_params

        def numbered(kind):
            names = [name for name in layers if name.rstrip("_0123456789").endswith(kind)]
            return [layers[name] for name in sorted(names)]

        arrays = [layer[key] for layer in numbered("conv2_d") for key in "wb"]
        for mean, sigma in zip(numbered("mu"), numbered("sigma"), strict=True):
            arrays += [mean["w"], mean.get("b", 0 * sigma["b"]), sigma["w"], sigma["b"]]
        shared = [layer for layer in layers.values() if "w" not in layer]  # One bias for all.
        for layer in numbered("linear"):
            arrays += [layer["w"], (layer if "b" in layer else shared[0])["b"]]
        return list(map(from_jax, arrays))

    def learn(self, batch):
        jax, losses, normals = self.jax, [], []
        steps = self.transition(
            channels_last(batch.obs), batch.action, batch.reward,
            np.float32(self.gamma * ~batch.terminated), channels_last(batch.next_obs),
        )  # fmt: skip
        self.agent._replay = replay = mock.Mock()
        replay.sample.return_value = (steps, None, batch.weight) if self.is_prioritized else steps

        def grad(function, has_aux=False):
            def gradient(*arguments):
                value, slopes = jax.value_and_grad(function, has_aux=has_aux)(*arguments)
                losses.append(value[0] if has_aux else value)
                return (slopes, value[1]) if has_aux else slopes

            return gradient

        def noise(*arguments, draw=jax.random.truncated_normal, **options):
            normals.append(np.asarray(draw(*arguments, **options)))
            return normals[-1]

        self.agent._update = getattr(self.agent._update, "__wrapped__", self.agent._update)
        with mock.patch("jax.grad", grad), mock.patch("jax.random.truncated_normal", noise):
            self.agent._learn()
        draws = NO_DRAWS
        if self.is_noisy:
            normal = np.concatenate(normals, axis=1).reshape(3, -1)
            learning, choosing, target = np.copysign(np.sqrt(abs(normal)), normal)
            draws = Noises(target, learning, choosing)
        priorities = replay.update_priorities.call_args[0][1] if self.is_prioritized else None
        return losses[0], priorities, draws

    def update_target(self):
        self.agent._target_params = self.agent._online_params


class Dopamine(Learner):
    gin_file, module, kind = (
        "jax/agents/dqn/configs/dqn.gin",
        "jax.agents.dqn.dqn_agent",
        "JaxDQNAgent",
    )
    trainer, place_of_loss = module, 2
    bindings, layers = (), ("Conv_0", "Conv_1", "Conv_2", "Dense_0", "Dense_1")
    draws = NO_DRAWS

    def __init__(self, folder):
        import gin

        sys.path.insert(0, str(folder / "dopamine"))
        leave_out("gym", "gym.spaces", "gym.spaces.box", "snappy", "baselines.common")
        leave_out("dopamine.jax.continuous_networks")
        module = importlib.import_module(f"dopamine.{self.module}")
        lines = Path(folder, "dopamine/dopamine", self.gin_file).read_text().splitlines()
        lines = [line for line in lines if not line.startswith("import")]
        gin.parse_config([*lines, *self.bindings], skip_unknown=True)
        self.agent = getattr(module, self.kind)(num_actions=ACTIONS, seed=0)
        self.agent._replay = SimpleNamespace(add_count=np.inf)
        self.agent._sample_from_replay_buffer = lambda: None

    def weights(self):
        layers = self.agent.online_params["params"]
        return [from_jax(layers[name][key]) for name in self.layers for key in ("kernel", "bias")]

    def learn(self, batch):
        self.agent.training_steps = (
            4  # An update is due, and no target update unless at every step.
        )
        self.agent.replay_elements = {
            "state": channels_last(batch.obs), "next_state": channels_last(batch.next_obs),
            "action": batch.action, "reward": batch.reward, "terminal": batch.terminated,
        }  # fmt: skip
        module, results = sys.modules[f"dopamine.{self.trainer}"], []

        def train(*arguments, own=module.train):
            results.extend(own(*arguments))
            return results

        with mock.patch.object(module, "train", train):
            self.agent._train_step()
        return results[self.place_of_loss], None, self.draws

    def update_target(self):
        self.agent._sync_weights()


class DrQ(Dopamine):
    gin_file = "labs/atari_100k/configs/DrQ_eps.gin"
    module, kind = "labs.atari_100k.atari_100k_rainbow_agent", "Atari100kRainbowAgent"
    trainer, place_of_loss = "jax.agents.full_rainbow.full_rainbow_agent", 3
    bindings = ("Atari100kRainbowAgent.data_augmentation = False",)
    layers = (*Dopamine.layers, "Dense_2")
    settings = {"hidden": (512, 512)}  # noqa: RUF012

    def prepare(self, agent):
        for network in (agent.online, agent.target):  # Both streams share the one hidden layer.
            del network.advantage[0], network.value[0]


class IQN(Dopamine):
    gin_file = "jax/agents/implicit_quantile/configs/implicit_quantile.gin"
    module = trainer = "jax.agents.implicit_quantile.implicit_quantile_agent"
    kind, place_of_loss, rows = "JaxImplicitQuantileAgent", 3, 8
    bindings = ("JaxImplicitQuantileAgent.num_quantile_samples = 64",)
    layers = (*Dopamine.layers, "Dense_2")

    def learn(self, batch):
        own, target = np.random.default_rng(0).random((2, 1, 64), np.float32)
        self.draws = Noises(None, None, None, own.repeat(self.rows, 0), target.repeat(self.rows, 0))
        levels = itertools.cycle([target.T, target.T, own.T])  # To choose, to look up, to learn.
        with mock.patch("jax.random.uniform", lambda *_, **__: next(levels)):
            return super().learn(batch)


class Munchausen(Dopamine):
    """Equation 2 of Vieillard et al. 2020, on Dopamine's network. It is not the authors' code."""

    bindings = ("create_optimizer.learning_rate = 5e-5", "create_optimizer.eps = 3.125e-4")

    def learn(self, batch, alpha=0.9, tau=0.03):
        import jax
        import optax

        agent, rows = self.agent, np.arange(len(batch))

        def values(weights, stacks):
            return jax.vmap(lambda x: agent.network_def.apply(weights, x).q_values)(stacks)

        obs, next_obs = channels_last(batch.obs), channels_last(batch.next_obs)
        now, following = (values(agent.target_network_params, x) for x in (obs, next_obs))
        bonus = (tau * jax.nn.log_softmax(now / tau))[rows, batch.action].clip(-1, 0)
        soft = tau * jax.nn.logsumexp(following / tau, axis=1)
        goal = batch.reward + alpha * bonus + agent.cumulative_gamma * ~batch.terminated * soft
        loss, slopes = jax.value_and_grad(
            lambda weights: optax.huber_loss(values(weights, obs)[rows, batch.action], goal).mean()
        )(agent.online_params)
        changes, agent.optimizer_state = agent.optimizer.update(slopes, agent.optimizer_state)
        agent.online_params = optax.apply_updates(agent.online_params, changes)
        return loss, None, NO_DRAWS


class BTR(Learner):
    rows = 8

    def __init__(self, folder):
        sys.path.insert(0, str(folder / "BeyondTheRainbow"))
        leave_out("torchvision.utils", "memory", "ExperienceReplay")
        torch.manual_seed(0)
        self.rng = np.random.default_rng(0)
        # Its Adam is made for a batch of 256, and is then given smaller ones, as ours is.
        self.agent = agent = importlib.import_module("Agent").Agent(
            ACTIONS, (4, 84, 84), "cpu", 1, "", 50_000_000, adamw=False
        )
        agent.batch_size, agent.env_steps, agent.grad_steps = self.rows, np.inf, 1
        agent.memories[0].priority_weight = 0
        # Its cosines have the frequencies 0 to 63, and ours 1 to 64. The odd ones out stay at 0.
        without(agent.net.cos_embedding.weight, 0)
        self.norms = [
            [m for m in net.modules() if type(m).__name__ == "_SpectralNorm"]
            for net in (agent.net, agent.tgt_net)
        ]
        self.update_target()

    def prepare(self, agent):
        without(agent.online.embedding.linear.weight, -1)
        ours = [m for m in agent.online.modules() if type(m).__name__ == "_SpectralNorm"]
        for own, theirs in zip(ours, self.norms[0], strict=True):
            own.load_state_dict(theirs.state_dict())

    def noisy_layers(self, net):
        return [*net.dueling.advantage_branch[::2], *net.dueling.value_branch[::2]]

    def weights(self):
        net = self.agent.net
        order = np.arange(2304).reshape(64, 36).T.ravel()  # We flatten with the channels last.
        arrays = list(net.conv.parameters())
        arrays += [net.cos_embedding.weight[order].roll(-1, 1), net.cos_embedding.bias[order]]
        for layer in self.noisy_layers(net):
            own = order if layer.in_features == len(order) else np.s_[:]
            arrays += [layer.weight_mu[:, own], layer.bias_mu]
            arrays += [layer.weight_sigma[:, own], layer.bias_sigma]
        return [array.detach().numpy().copy() for array in arrays]

    def give_noise(self, net):
        draws = []
        for layer in self.noisy_layers(net):
            into, out_of = map(layer._scale_noise, (layer.in_features, layer.out_features))
            layer.weight_epsilon.copy_(out_of.outer(into))
            layer.bias_epsilon.copy_(out_of)
            draws += [into.reshape(64, 36).T.ravel() if len(into) == 2304 else into, out_of]
        return torch.cat(draws).numpy()

    def learn(self, batch):
        agent, losses = self.agent, []
        noise, target_noise = self.give_noise(agent.net), self.give_noise(agent.tgt_net)
        own, target = self.rng.random((2, self.rows, 8), np.float32)
        columns = batch.obs, batch.reward, batch.action, batch.next_obs, batch.terminated
        agent.sample = lambda: (*map(torch.tensor, (*columns, batch.weight)), None, 0, 0)
        # It estimates its spectral norms anew in every pass, and we in one for each update.
        for norm in itertools.chain(*self.norms):
            norm.eval()
        for norm, weight in zip(self.norms[0], originals(agent.net), strict=True):
            norm.train()(weight)
            norm.eval()

        def backward(loss, own=torch.Tensor.backward):
            losses.append(loss.item())
            own(loss)

        with contextlib.ExitStack() as stack:
            levels = map(torch.tensor, (target, own, own))
            stack.enter_context(mock.patch("torch.rand", lambda *_: next(levels)))
            stack.enter_context(mock.patch("torch.Tensor.backward", backward))
            stack.enter_context(mock.patch.object(agent.tgt_net, "reset_noise"))
            agent.learn_call()
        priorities = agent.memories[0].update_priorities.call_args[0][1]
        return losses[0], priorities, Noises(target_noise, noise, noise, own, target)

    def update_target(self):
        self.agent.replace_target_network()


def originals(net):
    return [weight for name, weight in net.named_parameters() if name.endswith("original")]


def without(weight, column):
    """Hold a column of a matrix at zero."""
    weight.data[:, column] = 0
    kept = torch.ones(weight.shape[1])
    kept[column] = 0
    weight.register_hook(lambda gradient: gradient * kept)


LEARNERS = {
    "nature": lambda folder: Zoo(folder, "dqn"),
    "double": lambda folder: Zoo(folder, "double_q"),
    "prioritized": lambda folder: Zoo(folder, "prioritized"),
    "rainbow": lambda folder: Zoo(folder, "rainbow"),
    "dopamine": Dopamine,
    "iqn": IQN,
    "drq": DrQ,
    "munchausen": Munchausen,
    "btr": BTR,
}
