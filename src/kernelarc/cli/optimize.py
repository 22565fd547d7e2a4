"""The `optimize` command: its options, as the settings of a campaign."""

import time
from pathlib import Path
from typing import Annotated

import typer

from kernelarc.campaign.values import parse_bytes, parse_duration, parse_price
from kernelarc.cli.options import (
    BaselinesOption,
    Effort,
    JsonOption,
    LibraryOption,
    ObjectiveOption,
    PrecisionOption,
    SanitizeOption,
    WorkloadsOption,
)
from kernelarc.problem.errors import InputError


def optimize(
    problems: Annotated[list[str], typer.Argument(metavar="PROBLEM...", help="Problems, or campaigns to resume.")],
    out: Annotated[Path | None, typer.Option(help="The campaign folder; for several problems, their parent.")] = None,
    budget: Annotated[str | None, typer.Option(help="Time for each campaign, resumes included; 5m by default.")] = None,
    candidates: Annotated[int | None, typer.Option(min=0, help="Stop once the campaign has this many.")] = None,
    target: Annotated[float | None, typer.Option(min=1, help="Stop at this speed-up over eager.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N; several as cuda:0,cuda:1 or cuda:all.")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Also judge on a Ray cluster's devices.")] = None,
    workloads: WorkloadsOption = None,
    start: Annotated[Path | None, typer.Option(help="Your own kernel: a baseline, and its KNOBS are searched.")] = None,
    objective: ObjectiveOption = None,
    precision: PrecisionOption = None,
    max_extra_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most that a call may take beyond the reference's peak.")
    ] = None,
    deterministic: Annotated[bool | None, typer.Option(help="The same inputs must give the same bits.")] = None,
    sanitize: SanitizeOption = False,
    seed: Annotated[int | None, typer.Option(help="Fixes what each agent proposes, given the same verdicts.")] = None,
    retention: Annotated[int | None, typer.Option(min=1, help="Agents see only this many latest conclusions.")] = None,
    learn_from: Annotated[
        list[Path] | None, typer.Option(help="A campaign, or a folder of them, to learn from.")
    ] = None,
    baselines: BaselinesOption = None,
    llm: Annotated[str | None, typer.Option(metavar="PROVIDER:MODEL", help="Add language-model agents.")] = None,
    llm_url: Annotated[str | None, typer.Option(help="The model's address, if it is not the provider's own.")] = None,
    agent_command: Annotated[str | None, typer.Option(help="Add agents that run this program for each turn.")] = None,
    agents: Annotated[int | None, typer.Option(min=1, max=32, help="How many of those; 3 by default.")] = None,
    sites: Annotated[
        int, typer.Option(min=0, max=16, help="Offer authors this many of the hottest sites, not the whole problem.")
    ] = 0,
    library: LibraryOption = None,
    strategies: Annotated[Path | None, typer.Option(help="A folder of strategies to add to or replace ours.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For the whole campaign, resumes included.")] = None,
    max_cost: Annotated[float | None, typer.Option(min=0, help="Dollars for the whole campaign.")] = None,
    price: Annotated[str | None, typer.Option(metavar="IN,OUT", help="Dollars for a million tokens.")] = None,
    effort: Annotated[Effort | None, typer.Option(help="How hard the model thinks; by default, as it would.")] = None,
    reply_tokens: Annotated[
        int | None, typer.Option(min=1, help="For one answer and its thoughts: 32,000, or 64,000 from --effort high.")
    ] = None,
    turn_timeout: Annotated[str, typer.Option(help="Time for one turn of --agent-command.")] = "10m",
    as_json: JsonOption = False,
) -> None:
    """Search for a faster implementation. Run it again to resume."""
    began = time.monotonic()
    from kernelarc.campaign.scores import read_baselines
    from kernelarc.campaign.settings import Authors, Settings
    from kernelarc.cli import campaigns
    from kernelarc.problem.candidate import load_candidate

    if llm is None and any(given is not None for given in (llm_url, effort, max_tokens, max_cost, price)):
        raise InputError("--llm-url, --effort, --max-tokens, --max-cost and --price need --llm")
    if agents and llm is None and agent_command is None:
        raise InputError("--agents needs --llm or --agent-command")
    authors = Authors(
        llm=llm,
        address=llm_url,
        command=agent_command,
        count=agents or Authors.count,
        turn_seconds=parse_duration(turn_timeout, "--turn-timeout"),
        effort=effort.value if effort else None,
        reply_tokens=reply_tokens,
        max_tokens=max_tokens,
        max_dollars=max_cost,
        price=None if price is None else parse_price(price),
    )
    settings = Settings(
        budget=Settings.budget if budget is None else parse_duration(budget),
        is_budget_firm=budget is not None,
        candidates=candidates,
        target=target,
        device=device,
        ray=ray,
        objective=objective.value if objective else None,
        precision=precision.value if precision else None,
        max_extra_bytes=None if max_extra_memory is None else parse_bytes(max_extra_memory),
        deterministic=deterministic,
        sanitize=sanitize,
        seed=seed,
        start=load_candidate(start) if start else None,
        retention=retention,
        strategies=strategies,
        authors=authors,
        learn_from=tuple(learn_from or ()),
        sites=sites,
        libraries=tuple(library or ()),
    )
    times = read_baselines(baselines) if baselines else None
    if len(problems) == 1:
        return campaigns.optimize_one(problems[0], workloads, out, settings, times, began, as_json)
    if start or workloads:
        raise InputError("--start and --workloads are for one problem at a time")
    campaigns.optimize_many(problems, out, settings, times, as_json)
