"""Names that mean something in a campaign's records."""

import re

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
HOME = ""  # in place of a judge's name: the one in the campaign's own process
UNLIMITED = -1  # as a remembered limit, since None there means that none was ever chosen


def is_reserved(agent: str) -> bool:
    """An agent that a user names so gets a prefix."""
    return agent in (BASELINE, TUNER, RECALL, DEFAULT, SITE_AGENT, "campaign") or bool(
        re.fullmatch(r"(llm|command)-\d+", agent)
    )
