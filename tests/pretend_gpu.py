"""A pretend GPU: the CPU computes, but tensors follow CUDA's rules about where they lie.

A tensor on it reports `cuda:0`, cannot become an array, and cannot meet a CPU tensor. As with
cuDNN, a recurrent layer in eval mode gives no gradient. It has no streams and no graphs.
"""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map

CARD = torch.device("cuda", 0)
TRANSFERS = ("copy_", "__setitem__", "__getitem__", "__set__", "__deepcopy__")
NO_COMPUTATION = ("_parse_to", "device", "_has_compatible_shallow_copy_type")


def tensors_in(value):
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def is_on_card(tensor):
    return hasattr(tensor.untyped_storage(), "on_card")


def onto_card(value):
    for tensor in tensors_in(value):
        tensor.untyped_storage().on_card = True
    return value


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value[:3] in "cpu cuda")


class Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in NO_COMPUTATION:
            return function(*args, **kwargs)
        if name == "__get__":
            return self.attribute(function, args[0])
        asked = [v for v in (*(args if name == "to" else ()), kwargs.get("device")) if is_device(v)]
        if asked or name in ("cpu", "cuda"):
            return self.place(function, name, args, kwargs, str(asked[0]) if asked else name)
        tensors = tensors_in((args, kwargs))
        if not any(map(is_on_card, tensors)):
            return function(*args, **kwargs)
        return self.compute(function, name, args, kwargs, tensors)

    def attribute(self, getter, tensor):
        name = getter.__self__.__name__
        if not is_on_card(tensor):
            return getter(tensor)
        value = {"device": CARD, "is_cpu": False}.get(name, getter(tensor))
        return onto_card(value) if name == "grad" else value

    def place(self, function, name, args, kwargs, device):
        args, kwargs = tree_map(lambda v: "cpu" if is_device(v) else v, (args, kwargs))
        result = args[0] if name == "cuda" else function(*args, **kwargs)
        wants_card = device.startswith("cuda")
        if result is not None and is_on_card(result) != wants_card:
            result = result.clone()
        return onto_card(result) if wants_card else result

    def compute(self, function, name, args, kwargs, tensors):
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError("a tensor on the GPU cannot become an array")
            return function(*args, **kwargs).copy()
        is_mixed = any(tensor.ndim and not is_on_card(tensor) for tensor in tensors)
        is_indexed_from_card = name.endswith("item__") and not is_on_card(args[0])
        if is_indexed_from_card or (is_mixed and name not in (*TRANSFERS, "to")):
            raise RuntimeError(f"{name} was given tensors on two devices")
        result = function(*args, **kwargs)
        if name in ("gru", "lstm") and result[0].requires_grad and not args[6]:
            result[0].register_hook(refuse_gradient)
        if name.startswith("adaptive_max_pool") and tensors_in(result)[0].requires_grad:
            raise RuntimeError("this pooling has no deterministic gradient on a GPU")
        return result if name == "copy_" else onto_card(result)


def refuse_gradient(gradient):
    raise RuntimeError("cuDNN gives a recurrent layer's gradient only in training mode")


@contextmanager
def pretend_gpu(cards=1):
    plain_run = threading.Thread.run

    def run_under_rules(thread):
        with Rules():
            plain_run(thread)

    with (
        patch("torch.cuda.is_available", return_value=True),
        patch("torch.cuda.device_count", return_value=cards),
        patch("torch.cuda.get_rng_state", return_value=torch.zeros(8, dtype=torch.uint8)),
        patch("torch.cuda.set_rng_state"),
        patch("threading.Thread.run", run_under_rules),
        Rules(),
    ):
        yield
