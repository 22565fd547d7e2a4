"""Code that KernelArc's moves did not write. In a recipe it is one name, and its knobs are those that it declares."""

import io
import json
import tokenize

from kernelarc.compiler.patterns.binding import BINDING
from kernelarc.problem.candidate import Candidate, content_hash
from kernelarc.problem.gathering import CUDA_HELPER
from kernelarc.problem.recipe import Recipe
from kernelarc.store.names import AUTHORED, source_in

_LAYOUT = (tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)


def source_name(candidate: Candidate) -> str:
    """Python's comments and spacing, and the entry file's name, make no difference to it."""
    files = {
        "" if path == candidate.entry else path: _tokens(text) if path.endswith(".py") else text.strip()
        for path, text in candidate.files.items()
        if path != CUDA_HELPER
    }
    described = json.dumps([files, candidate.function, candidate.destination_passing], sort_keys=True)
    return AUTHORED + content_hash(described, 12)


def _tokens(text: str) -> list[str] | str:
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (tokenize.TokenError, SyntaxError, ValueError, SystemError):
        return text
    kept = [token for token in tokens if token.type not in (tokenize.COMMENT, tokenize.NL)]
    return [tokenize.tok_name[token.type] if token.type in _LAYOUT else token.string for token in kept]


def binding_in(recipe: Recipe) -> tuple[str, str] | None:
    found = [(move, str(knobs[BINDING])) for move, knobs in recipe.items() if BINDING in knobs]
    return found[0] if found and not source_in(recipe) else None
