"""Eager, `torch.compile` and the user's own kernel, through the same guard as every candidate."""

import math

from kernelarc.agents.protocol import Proposal
from kernelarc.agents.space import Space
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.trial import try_out
from kernelarc.guard.check import unusable_reference
from kernelarc.guard.judge.evaluation import Submission
from kernelarc.problem.recipe import Recipe
from kernelarc.store.names import BASELINE, EAGER, START, TORCH_COMPILE
from kernelarc.store.records import Evidence

_LEAST_PATIENCE = 60.0


def judge_baselines(judge_pool: JudgePool, ledger: Ledger, space: Space, *, has_start: bool) -> None:
    recipes: dict[str, Recipe] = {EAGER: {}, TORCH_COMPILE: {TORCH_COMPILE: {}}}
    if has_start:
        recipes[START] = {START: {}}
    # Dynamo unrolls a loop over data, such as a batch's requests, and Inductor may then take many minutes.
    unrolls = any(program.depends_on_data for program in space.programs)
    patience = max(_LEAST_PATIENCE, ledger.budget.seconds / 2) if unrolls else math.inf
    for name, recipe in recipes.items():
        if name not in ledger.standings.baselines:
            source = space.stock_compiled() if name == TORCH_COMPILE else space.render(recipe)
            _judge_baseline(judge_pool, ledger, Proposal(recipe, source, name), patience)
        if name == EAGER and (failure := ledger.standings.baselines[name].evidence.failure):
            raise unusable_reference(failure)
    status = (failure := ledger.standings.baselines[TORCH_COMPILE].evidence.failure) and failure.status
    if status == "TIMEOUT" and unrolls:
        space.spare_inductor_the_whole()
    if status == "INCORRECT_NUMERICAL":
        space.keep_roundings()
    else:
        space.withdraw("exact_fusion")  # it can only be slower than fusing everything


def _judge_baseline(judge_pool: JudgePool, ledger: Ledger, proposal: Proposal, patience: float) -> None:
    name = proposal.hypothesis
    failure = None
    if name == TORCH_COMPILE:
        ledger.log(BASELINE, "baseline", "compiling with torch.compile, apart from the budget")
        with ledger.budget.aside():
            failure = judge_pool.judge.compile(Submission(proposal.candidate, trusted=True), patience)
    if failure:
        ledger.record(BASELINE, None, proposal, Evidence(failure=failure))
    else:
        failure = try_out(judge_pool, ledger, BASELINE, None, proposal).evidence.failure
    if failure:
        ledger.log(BASELINE, "baseline", f"{name} is rejected ({failure.status}): {failure.reason}")
    elif name != EAGER:
        speedups = ledger.standings.speedups()
        ledger.log(BASELINE, "baseline", f"{name} runs at {speedups[EAGER] / speedups[name]:.2f}x eager")
