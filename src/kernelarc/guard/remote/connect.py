"""Starts the other judges beside the campaign's own, and leaves out those whose device or software is unlike its."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import torch

from kernelarc.guard import devices
from kernelarc.guard.judge.evaluation import Rules
from kernelarc.guard.judge.service import Clerk
from kernelarc.guard.remote.process import ProcessLink
from kernelarc.guard.remote.transport import Link, Lost
from kernelarc.problem.model import Problem


class Summons(NamedTuple):
    link: Link
    clerk: Future[Clerk | None]  # None if its GPU already has a judge. It may raise Lost


class _Proxy:
    def __init__(self, link: Link) -> None:
        self._link = link

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._link.call, method)


def _open(link: Link, own: devices.Identity, taken: set[str], problem: Problem, rules: Rules) -> Clerk | None:
    theirs: devices.Identity = link.call("identify", own.device_type)
    if theirs.uuid in taken:
        return None  # its actor stays, which keeps Ray's other jobs off that GPU
    if unlike := theirs.differences(own):
        raise Lost(f"unlike devices are never mixed, and it has {unlike}")
    link.call("open", problem.model_copy(update={"files": link.deliver(problem.files)}), rules, link.sharers)
    return cast(Clerk, _Proxy(link))


@contextlib.contextmanager
def find_links(local: Sequence[torch.device], ray_address: str | None, *, is_chosen: bool) -> Iterator[list[Link]]:
    """To all judges but that of the first local device."""
    with contextlib.ExitStack() as stack:
        links: list[Link] = []
        if ray_address is not None:
            from kernelarc.guard.remote.cluster import join_cluster  # an optional extra

            links += stack.enter_context(join_cluster(ray_address, local[0].type, is_chosen=is_chosen))
        for device in local[1:]:
            links.append(stack.enter_context(contextlib.closing(ProcessLink(device, len(local)))))
        yield links


@contextlib.contextmanager
def summon(
    links: Sequence[Link], local: Sequence[torch.device], problem: Problem, rules: Rules
) -> Iterator[list[Summons]]:
    own, uuids = devices.identify(local[0]), {devices.visible_name(device) for device in local} - {""}
    with ThreadPoolExecutor(len(links) or 1) as threads, contextlib.ExitStack() as closing:
        found = []
        for link in links:
            closing.callback(link.close)  # first, which ends any thread that still waits for it
            taken = set() if isinstance(link, ProcessLink) else uuids
            found.append(Summons(link, threads.submit(_open, link, own, taken, problem, rules)))
        yield found
