"""Names that mean something in a campaign's records."""

import re

from kernelarc.problem.recipe import Recipe

# What is timed side by side. The last two also stand for whole implementations in a recipe.
OURS = "ours"
EAGER = "eager"
TORCH_COMPILE = "torch_compile"
START = "start"
BASELINE = "baseline"  # in place of an agent's name; the attempt's hypothesis says which
TUNER = "tuner"
RECALL = "recall"
DEFAULT = "default"
SITE_AGENT = "sites"
LIBRARY_AGENT = "kernel-library"
AUTHORED = "source-"  # begins the name of an author's source, in a recipe
HOME = ""  # in place of a judge's name: the one in the campaign's own process
UNLIMITED = -1  # as a remembered limit, since None there means that none was ever chosen


def is_reserved(agent: str) -> bool:
    """An agent that a user names so gets a prefix."""
    return agent in (BASELINE, TUNER, RECALL, DEFAULT, SITE_AGENT, LIBRARY_AGENT, "campaign") or bool(
        re.fullmatch(r"(llm|command)-\d+", agent)
    )


def source_in(recipe: Recipe) -> str | None:
    """The whole implementation that it stands for, if no move wrote that."""
    return next((name for name in recipe if name == START or name.startswith(AUTHORED)), None)


def is_authored(recipe: Recipe) -> bool:
    """By a model or an outside agent, tuned or not."""
    return source_in(recipe) not in (None, START)


def is_as_written(recipe: Recipe) -> bool:
    return is_authored(recipe) and not any(recipe.values())


def holds_a_source(recipe: Recipe) -> bool:
    """Whether it runs any code that no move wrote, for the whole or on a site. The guard does not trust such code."""
    on_sites = (f'"{AUTHORED}' in str(choice) for knobs in recipe.values() for choice in knobs.values())
    return bool(source_in(recipe)) or any(on_sites)
