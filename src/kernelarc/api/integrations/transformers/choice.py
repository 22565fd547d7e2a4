"""From a step's logits to the next step's inputs, without a word from the device to the host."""

import weakref
from collections.abc import Callable

import torch
import transformers as hf
from cuda.bindings import driver
from torch import Tensor

from kernelarc.api.backend.replays import record
from kernelarc.api.integrations.transformers.request import Rule
from kernelarc.kernels.sampling import draw, truncation
from kernelarc.kernels.sampling.draw import Progress
from kernelarc.ops.dispatch import triton_shared_memory


class Chooser:
    def __init__(self, rule: Rule, reports: Tensor) -> None:
        self._rule = rule
        self._reports = reports
        self._bans: list[tuple[Tensor, int]] = []
        self._pick: _KernelPick | _PlainPick | None = None

    def __call__(self, logits: Tensor, progress: Progress, start: int, column: int) -> None:
        """Gives each row its token in `column`, and reports it. Tokens begin at `start`. It may overwrite `logits`."""
        for penalty in self._rule.penalties:
            logits = penalty(progress.sequences[:, start:column], logits.float())
        if self._pick is None:
            self._prepare(logits)
        assert self._pick
        for tokens, until in self._bans:
            if column - start < until:
                logits.index_fill_(1, tokens, -torch.inf)
        self._pick(logits, progress, self._reports, column)

    def _prepare(self, logits: Tensor) -> None:
        for tokens, until in self._rule.bans:
            self._bans.append((tokens[(tokens >= 0) & (tokens < logits.shape[1])], until))
        self._pick = _KernelPick(self._rule, logits) if has_kernels(logits) else _PlainPick(self._rule)


def has_kernels(logits: Tensor) -> bool:
    return logits.dtype in truncation.DTYPES and triton_shared_memory(logits) > 0


class _KernelPick:
    """Replays its kernels as a CUDA graph, since launching them takes far longer than running them."""

    def __init__(self, rule: Rule, like: Tensor) -> None:
        self._logits = like.new_empty(like.shape)
        self._draw = draw.Draw(self._logits, rule.temperature if rule.is_sampled else None, rule.ends, rule.padding)
        self._truncation = None
        if rule.top_k or rule.top_p < 1:
            self._truncation = truncation.Truncation(self._logits, rule.temperature, rule.top_k, rule.top_p)
        self._replay: _Captured | None = None
        self._progress: Progress | None = None  # that the graph advances

    def __call__(self, logits: Tensor, progress: Progress, reports: Tensor, column: int) -> None:
        self._logits.copy_(logits)
        self._draw.renew_noise()
        if self._replay and progress is self._progress:
            self._replay()
            return
        self._launch(progress, reports)
        if logits.is_cuda:
            self._replay = _Captured(lambda: self._launch(progress, reports))
            self._progress = progress

    def _launch(self, progress: Progress, reports: Tensor) -> None:
        if self._truncation:
            self._truncation.launch()
        self._draw.launch(progress, reports)


class _Captured:
    """Replays a function's launches, on the stream that is now the current one."""

    def __init__(self, launch: Callable[[], None]) -> None:
        self._stream = torch.cuda.current_stream().cuda_stream
        self._graph, _ = record(launch)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False

    def __call__(self) -> None:
        [status] = driver.cuGraphLaunch(self._graph, self._stream)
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

    def __call__(self, logits: Tensor, progress: Progress, reports: Tensor, column: int) -> None:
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
        progress.sequences[:, column] = tokens
        status = torch.where(progress.has_ended.all(), draw.ENDED.value, draw.RUNNING.value)
        status = status.masked_fill(is_invalid, draw.INVALID.value)
        reports[column % len(reports)].copy_(torch.cat([tokens, status[None]]), non_blocking=True)
