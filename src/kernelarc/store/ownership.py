"""Who may do what in a campaign folder. One process judges at a time, and only one of those is a search."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelarc.problem.errors import InputError
from kernelarc.store.folder import DATA, DATABASE, Store, is_campaign, read_campaign
from kernelarc.store.locks import locked

_SEARCH_LOCK = ".search.lock"
_JUDGE_LOCK = ".judge.lock"
_IGNORE = ".gitignore"
_TRIES = 5  # `is_searching` holds the lock for a moment
_TRY_SECONDS = 0.03


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {folder} as a campaign folder: {error.strerror}") from error


@contextlib.contextmanager
def _locked(folder: Path, name: str, *, wait: bool) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        with _explained(folder):
            is_held = stack.enter_context(locked(folder / name, wait=wait))
        yield is_held


def right_to_judge(store: Store, *, wait: bool = False) -> contextlib.AbstractContextManager[bool]:
    return _locked(store.folder, _JUDGE_LOCK, wait=wait)


def is_searching(store: Store) -> bool:
    with _locked(store.folder, _SEARCH_LOCK, wait=False) as is_free:
        return not is_free


def _is_vacant(folder: Path) -> bool:
    return not folder.exists() or all(path.name == _SEARCH_LOCK for path in folder.iterdir())


@contextlib.contextmanager
def own_campaign(folder: Path, on_wait: Callable[[], None]) -> Iterator[Store]:
    """Creates the folder if need be, keeps a second `optimize` out of it, and waits for a `drain` to end."""
    with _explained(folder):
        if not (_is_vacant(folder) or is_campaign(folder)):
            raise InputError(f"{folder} holds other files and no campaign: choose another --out")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if is_campaign(folder):
        Store(folder, writes=False).close()  # a database that is not ours is refused before a lock is put beside it
    with contextlib.ExitStack() as locks:
        for _ in range(_TRIES):
            if locks.enter_context(_locked(folder, _SEARCH_LOCK, wait=False)):
                break
            time.sleep(_TRY_SECONDS)
        else:
            raise InputError(f"another `kernelarc optimize` is running in {folder}")
        if not is_campaign(folder):
            with _explained(folder):  # it will hold the user's code, examples and weights
                (folder / DATABASE).touch(mode=0o600)
                (folder / _IGNORE).write_text("*\n")
        with contextlib.closing(Store(folder)) as store:
            store.verify()
            with right_to_judge(store) as is_free:
                if not is_free:
                    on_wait()
            with right_to_judge(store, wait=True):
                yield store


@contextlib.contextmanager
def removed_if_refused(folder: Path) -> Iterator[None]:
    """Takes away a campaign that begins within, if an error ends it before anything has passed the guard."""
    with _explained(folder):
        is_new = _is_vacant(folder)
        created = list(itertools.takewhile(lambda path: not path.exists(), [folder, *folder.parents]))
    try:
        yield
    except Exception:
        if is_new:
            with contextlib.suppress(OSError, InputError):  # what cannot be read or removed stays
                if folder.exists():
                    _remove_unless_used(folder)
                for path in created:
                    path.rmdir()
        raise


def _remove_unless_used(folder: Path) -> None:
    """Removes the campaign's files by name, so that any which the user has added meanwhile stay."""
    with locked(folder / _SEARCH_LOCK, wait=False) as is_free:
        if not is_free:
            return
        if is_campaign(folder):
            with read_campaign(folder) as store:
                attempts = itertools.chain.from_iterable(map(store.attempts, store.setups()))
                if store.queue() or any(not attempt.evidence.failure for attempt in attempts):
                    return
                problem = store.problem()
            for path in problem.files.values() if problem else ():
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                (folder / DATA).rmdir()
            for name in (DATABASE, _IGNORE, _JUDGE_LOCK):
                (folder / name).unlink(missing_ok=True)
        (folder / _SEARCH_LOCK).unlink()
