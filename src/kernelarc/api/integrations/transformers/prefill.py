"""The prompt's pass through the model.

A short prompt takes the host several times as long as the device. So Dynamo traces it, once for all lengths, and
PyTorch's kernels are replayed as a CUDA graph. A plan would gain little more, and take far longer to compile.
"""

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor
from torch.fx import GraphModule

from kernelarc.api.backend.recompile_limit import make_room_for_graphs
from kernelarc.api.backend.replays import Replays
from kernelarc.api.integrations.transformers.request import Request
from kernelarc.capture.graph import DynamoGraph
from kernelarc.runtime.flags import readings
from kernelarc.runtime.guards import add_missing_guards
from kernelarc.runtime.torch_compat.dynamo import global_hooks, has_forward_hooks, steady_floats_fixed
from kernelarc.runtime.torch_compat.inductor import dynamo

SHORT = {"cuda": 1024, "cpu": 0}  # tokens in all rows, by device
_LEAST_LENGTH = 32
_MASK_ALIGNMENT = 16  # elements


class Prefilled(NamedTuple):
    logits: Tensor  # of each row's last token
    cached: list[Tensor]  # each layer's keys, and then its values. They may have spare columns at the end
    is_in_cache: bool  # whether the caller's cache holds them


def prefill(model: Any, request: Request) -> Prefilled:
    if not _is_replayed(model, request):
        logits = model._prefill(request.input_ids, request.config, request.inputs).logits[:, -1]
        return Prefilled(logits.clone(), _tensors_of(request.cache), is_in_cache=True)
    length = request.prompt_length
    # Padding after the prompt changes nothing in it.
    columns = torch.arange(_padded(length), device=request.input_ids.device).clamp(max=length - 1)
    tokens = request.input_ids[:, columns]
    mask = F.pad(request.inputs["attention_mask"], (0, len(columns) - length))
    positions = request.inputs["position_ids"][:, columns]
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in (tokens, mask, positions)]
    for tensor in inputs:
        dynamo.maybe_mark_dynamic(tensor, [0, 1])
    traced = torch.compile(types.MethodType(prompt_pass, model), backend=_replayed)
    logits, cached = traced(*inputs, columns[-1:].clone(), request.step_options)
    return Prefilled(logits, cached, is_in_cache=False)


def _padded(length: int) -> int:
    """Returns one of few lengths, since capturing a graph takes longer than running the prompt without one."""
    granule = max(_LEAST_LENGTH, 1 << max(length.bit_length() - 2, 0))
    return -(-length // granule) * granule


def prompt_pass(
    model: Any, tokens: Tensor, mask: Tensor, positions: Tensor, last: Tensor, options: dict[str, Any]
) -> tuple[Tensor, list[Tensor]]:
    cache = hf.DynamicCache()
    options = options | {"logits_to_keep": last}
    outputs = model(input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, **options)
    return outputs.logits[:, 0], _tensors_of(cache)


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _is_replayed(model: Any, request: Request) -> bool:
    tokens = request.input_ids
    device = tokens.device.type
    if request.config.disable_compile or request.config.prefill_chunk_size is not None:
        return False
    if request.inputs.get("inputs_embeds") is not None or request.cached_length:
        return False
    if torch.is_autocast_enabled(device):  # a graph would keep the addresses of its cached casts
        return False
    if "logits_to_keep" not in request.inputs or len(tokens) * _padded(tokens.shape[1]) > SHORT[device]:
        return False
    return not any(global_hooks()) and all(map(_is_stock, model.modules()))


def _is_stock(module: torch.nn.Module) -> bool:
    """Other code may count on the prompt's length, as a hook does that steers the last token."""
    is_changed = "forward" in vars(module) or has_forward_hooks(module)
    return type(module).forward.__module__.startswith(("torch.", "transformers.")) and not is_changed


def _replayed(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A backend that compiles nothing. A capture that draws random numbers fails, and the graph then runs as it is."""
    with steady_floats_fixed(module, {}):
        add_missing_guards()
        make_room_for_graphs(prompt_pass.__code__)
        graph = DynamoGraph(module, inputs)
    if graph.obstacle or graph.updated or not inputs[graph.dense[0]].is_cuda:
        return module.forward
    device = inputs[graph.dense[0]].device.index
    own = graph.module()
    for node in own.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        node.target = _attention
    own.recompile()
    by_flags: dict[Hashable, Replays] = {}

    def run(*given: Any) -> Any:
        flags = readings()
        if flags not in by_flags:
            by_flags[flags] = Replays(own.forward, graph, (), device)
        return by_flags[flags](*given)

    return run


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Avoids cuDNN, which builds a kernel for each new length. `sdpa_kernel` would affect other threads too."""
    call = torch.backends.cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if attn_mask is None or attn_mask.dtype != torch.bool or not torch.backends.cuda.can_use_efficient_attention(call):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    keys = key.shape[2]
    padded = query.new_full((*attn_mask.shape[:-1], keys + -keys % _MASK_ALIGNMENT), -torch.inf)
    bias = padded[..., :keys].masked_fill_(attn_mask, 0).expand(*query.shape[:3], keys)
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    attended: Tensor = efficient(query, key, value, bias, False, dropout_p, is_causal, scale=scale)[0]
    return attended
