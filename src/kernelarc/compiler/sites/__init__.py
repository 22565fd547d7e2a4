"""Sites: the parts of a graph that one kernel could run. Each can be rewritten, and run, as a program of its own."""

from kernelarc.compiler.sites.choices import SITES, choice_text, find_sites, use_choices
from kernelarc.compiler.sites.site import Site

__all__ = ["SITES", "Site", "choice_text", "find_sites", "use_choices"]
