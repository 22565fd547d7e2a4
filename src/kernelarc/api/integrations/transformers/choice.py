"""From a step's logits to the next step's inputs, without a word from the device to the host."""

import weakref
from collections.abc import Callable

import torch
import transformers as hf
from cuda.bindings import driver
from torch import Tensor

from kernelarc.api.backend.replays import _record
from kernelarc.api.integrations.transformers.request import Rule
from kernelarc.kernels.sampling import draw, truncation
from kernelarc.kernels.sampling.draw import Progress
from kernelarc.ops.dispatch import triton_shared_memory


class Chooser:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._bans: list[tuple[Tensor, int]] = []
        self._pick: _KernelPick | _PlainPick | None = None

    def __call__(self, logits: Tensor, so_far: Tensor, progress: Progress, report: Tensor) -> None:
        """Appends a token to each row of `progress`, and reports it. It may overwrite the logits."""
        for penalty in self._rule.penalties:
            logits = penalty(so_far, logits.float())
        if self._pick is None:
            self._prepare(logits)
        assert self._pick
        for tokens, until in self._bans:
            if so_far.shape[1] < until:
                logits.index_fill_(1, tokens, -torch.inf)
        self._pick(logits, progress, report)

    def _prepare(self, logits: Tensor) -> None:
        for tokens, until in self._rule.bans:
            self._bans.append((tokens[(tokens >= 0) & (tokens < logits.shape[1])], until))
        self._pick = _KernelPick(self._rule, logits) if has_kernels(logits) else _PlainPick(self._rule)


def has_kernels(logits: Tensor) -> bool:
    return logits.dtype in truncation.DTYPES and triton_shared_memory(logits) > 0


class _KernelPick:
    def __init__(self, rule: Rule, like: Tensor) -> None:
        self._draw = draw.Draw(like, rule.temperature if rule.is_sampled else None, rule.ends, rule.padding)
        self._truncation = None
        if rule.top_k or rule.top_p < 1:
            self._truncation = truncation.Truncation(like, rule.temperature, rule.top_k, rule.top_p)
        self._replay: _Captured | None = None

    def __call__(self, logits: Tensor, progress: Progress, report: Tensor) -> None:
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        if self._truncation:
            logits = self._truncated(self._truncation, logits)
        self._draw(logits, progress, report)

    def _truncated(self, search: truncation.Truncation, logits: Tensor) -> Tensor:
        """The host would take ten times as long to launch these kernels as the device takes to run them."""
        search.load(logits)
        if self._replay:
            self._replay()
        else:
            search.apply()
            self._replay = _Captured(search.apply) if logits.is_cuda else None
        return search.logits


class _Captured:
    """Replays a function's launches on the current stream."""

    def __init__(self, launch: Callable[[], None]) -> None:
        self._graph, _ = _record(launch)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False

    def __call__(self) -> None:
        [status] = driver.cuGraphLaunch(self._graph, torch.cuda.current_stream().cuda_stream)
        if status:
            raise RuntimeError(f"CUDA answered {status.name}")


class _PlainPick:
    """Does the same with torch's operators, for a device that the kernels do not run on."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._warpers = hf.LogitsProcessorList([hf.TemperatureLogitsWarper(float(rule.temperature))])
        if rule.top_k:
            self._warpers.append(hf.TopKLogitsWarper(rule.top_k))
        if rule.top_p < 1:
            self._warpers.append(hf.TopPLogitsWarper(rule.top_p))

    def __call__(self, logits: Tensor, progress: Progress, report: Tensor) -> None:
        scores = logits.float()
        is_invalid = torch.zeros((), dtype=torch.bool, device=scores.device)
        if self._rule.is_sampled:
            probabilities = self._warpers(None, scores).softmax(-1)
            is_invalid = probabilities.isnan().any()
            scores = probabilities / torch.empty_like(probabilities).exponential_()
        tokens = scores.argmax(-1).masked_fill(progress.has_ended, self._rule.padding)
        progress.has_ended.logical_or_((tokens[:, None] == self._rule.ends).any(-1))
        progress.column.add_(1)
        progress.positions.add_(1)
        progress.tokens.copy_(tokens[:, None])
        progress.sequences.index_copy_(1, progress.column[None], progress.tokens)
        status = torch.where(progress.has_ended.all(), draw.ENDED.value, draw.RUNNING.value)
        status = status.masked_fill(is_invalid, draw.INVALID.value)
        report.copy_(torch.cat([tokens, status[None]]), non_blocking=True)
