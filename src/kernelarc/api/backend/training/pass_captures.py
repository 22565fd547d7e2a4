"""One CUDA graph of a forward or a backward pass. Only what the forward one saves stays in the graphs' memory."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from kernelarc.api.backend.replays import Pool, Recording
from kernelarc.api.backend.training.lean_operators import NAMESPACE
from kernelarc.compiler.ir import argument, aten, is_symbolic, value
from kernelarc.runtime.dispatch.copies import Copier, Results
from kernelarc.runtime.dispatch.tree import addresses_of, picker, reach, strided_copy, tensors_in
from kernelarc.runtime.torch_compat import pools
from kernelarc.runtime.torch_compat.core import OpOverload, TorchDispatchMode
from kernelarc.runtime.torch_compat.streams import current_raw_stream
from kernelarc.runtime.torch_compat.training import count_holders, is_unsafe_in_a_graph

Boxed = Callable[[list[Any]], Sequence[Any]]  # empties its list of inputs, so that it can free each in turn
_OURS = ("aten", "prims", "kernelarc", NAMESPACE)  # another's operator may do anything on the host
_SEEDS = torch.ops.prims.inductor_seeds.default


def obstacle_in(module: GraphModule, seen: Sequence[int]) -> str:
    """Returns why no CUDA graph could stand for this pass, if there is a reason. The caller gets the `seen` results."""
    for node in module.graph.nodes:
        fake = node.meta.get("val")
        if node.op == "placeholder" and (not isinstance(fake, Tensor) or is_symbolic(fake)):
            return "its sizes vary, or it takes more than tensors"
        if isinstance(fake, Tensor) and not is_on_a_gpu(fake):
            return "it has a tensor on the host"
        if hasattr(node.target, "namespace") and (node.target.namespace not in _OURS or _draws_by_itself(node)):
            return f"it calls {node.target}"
    results: Any = module.graph.output_node().args[0]
    # AOTAutograd makes a view again from the layout of its result, which a copy would not have.
    for fake in tensors_in([value(results[place]) for place in seen]):
        if fake.storage_offset() or reach(fake) != fake.nbytes:
            return "it returns a part of a tensor"
    return "it waits for the device" if is_unsafe_in_a_graph(module) else ""


def is_on_a_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _draws_by_itself(node: Node) -> bool:
    """Inductor's own random numbers all come from its seeds, which are drawn before each replay."""
    target = node.target
    is_seeded = isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags
    return is_seeded and target is not _SEEDS and argument(node, "dropout_p") != 0


def seeds_in(module: GraphModule) -> int:
    return sum(argument(node, "count") for node in module.graph.find_nodes(op="call_function", target=_SEEDS))


class _Seeds(TorchDispatchMode):
    """Takes the draws of Inductor's seeds out of a capture. A replay then gets the numbers that a plain call would."""

    def __init__(self, count: int, device: torch.device) -> None:
        super().__init__()
        self._unused = torch.empty(count, dtype=torch.int64, device=device)
        self._draws: list[tuple[Sequence[Any], Tensor]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not aten.randint.low_out:
            return function(*args, **kwargs or {})
        out = kwargs["out"]
        seeds, self._unused = self._unused.tensor_split([len(out)])
        self._draws.append((args, seeds))
        return out.copy_(seeds)

    def draw(self) -> None:
        for args, seeds in self._draws:
            aten.randint.low_out(*args, out=seeds)


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class PassCapture:
    """Reads the inputs at the `fixed` places where they lie now, and copies the others in.

    The results at the `copied` places are copied out, and those that are views of inputs are made anew. All others are
    lent to the caller, and there is no replay until it has let go of them.
    """

    def __init__(
        self, code: Boxed, inputs: Sequence[Tensor], fixed: Sequence[int], copied: Sequence[int], seeds: int, pool: Pool
    ) -> None:
        passing = sorted(set(range(len(inputs))).difference(fixed))
        own = [strided_copy(tensor) if place in passing else tensor for place, tensor in enumerate(inputs)]
        self._fixed_in = picker(fixed)
        self._addresses = addresses_of(self._fixed_in(inputs))
        self._passing_in = picker(passing)
        self._copies = self._passing_in(own)
        self._copier = Copier(self._copies)
        self._device = inputs[0].device
        self._seeds = _Seeds(seeds, self._device)

        def run(*tensors: Tensor) -> Sequence[Any]:
            with self._seeds:
                return code(list(tensors))

        self._recording = Recording(pool)
        results = list(self._recording.of(run, *own))
        given = set(map(memory_of, own))
        self._lent = {
            place: result.data
            for place, result in enumerate(results)
            if isinstance(result, Tensor) and place not in copied and memory_of(result) not in given
        }
        # What is copied out at once need not stay allocated.
        others = dict(zip(copied, pools.borrowed_tensors([results[place] for place in copied]), strict=True))
        others |= dict.fromkeys(self._lent)
        self._results = Results([others.get(place, result) for place, result in enumerate(results)], own)
        sharers = collections.Counter(map(memory_of, self._lent.values()))
        self._own_holders = [sharers[memory_of(tensor)] for tensor in self._lent.values()]
        self.lent_memory = set(sharers)
        self.fixed_memory = set(map(memory_of, self._fixed_in(inputs)))

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        is_free = list(map(count_holders, self._lent.values())) == self._own_holders
        return is_free and addresses_of(self._fixed_in(inputs)) == self._addresses

    def __call__(self, inputs: list[Tensor]) -> list[Any]:
        self._copier.copy(self._copies, self._passing_in(inputs))
        self._seeds.draw()
        self._recording.launch(current_raw_stream(self._device.index))
        results = self._results.for_the_caller(inputs)
        for place, tensor in self._lent.items():
            results[place] = tensor.data
        inputs.clear()
        return results
