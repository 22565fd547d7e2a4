"""Starts the other judges beside the campaign's own, and leaves out those whose device or software is unlike its."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import torch

from kernelarc.guard import devices
from kernelarc.guard.judge.evaluation import Rules
from kernelarc.guard.judge.service import JudgeService
from kernelarc.guard.remote.process import ProcessTransport
from kernelarc.guard.remote.transport import Lost, Transport
from kernelarc.problem.model import Problem


class Connection(NamedTuple):
    transport: Transport
    service: Future[JudgeService | None]  # None if its GPU already has a judge. It may raise Lost


class _Proxy:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._transport.call, method)


def _open(
    transport: Transport, own: devices.Identity, taken: set[str], problem: Problem, rules: Rules
) -> JudgeService | None:
    theirs: devices.Identity = transport.call("identify", own.device_type)
    if theirs.uuid in taken:
        return None  # its actor stays, which keeps Ray's other jobs off that GPU
    if unlike := theirs.differences(own):
        raise Lost(f"unlike devices are never mixed, and it has {unlike}")
    transport.call(
        "open", problem.model_copy(update={"files": transport.deliver(problem.files)}), rules, transport.sharers
    )
    return cast(JudgeService, _Proxy(transport))


@contextlib.contextmanager
def find_transports(
    local: Sequence[torch.device], ray_address: str | None, *, is_chosen: bool
) -> Iterator[list[Transport]]:
    """To all judges but that of the first local device."""
    with contextlib.ExitStack() as stack:
        transports: list[Transport] = []
        if ray_address is not None:
            from kernelarc.guard.remote.cluster import join_cluster  # an optional extra

            transports += stack.enter_context(join_cluster(ray_address, local[0].type, is_chosen=is_chosen))
        for device in local[1:]:
            transports.append(stack.enter_context(contextlib.closing(ProcessTransport(device, len(local)))))
        yield transports


@contextlib.contextmanager
def connect(
    transports: Sequence[Transport], local: Sequence[torch.device], problem: Problem, rules: Rules
) -> Iterator[list[Connection]]:
    own = devices.identify(local[0])
    uuids = {devices.visible_name(device) for device in local} - {""}
    with ThreadPoolExecutor(len(transports) or 1) as threads, contextlib.ExitStack() as closing:
        found = []
        for transport in transports:
            closing.callback(transport.close)  # first, which ends any thread that still waits for it
            taken = set() if isinstance(transport, ProcessTransport) else uuids
            found.append(Connection(transport, threads.submit(_open, transport, own, taken, problem, rules)))
        yield found
