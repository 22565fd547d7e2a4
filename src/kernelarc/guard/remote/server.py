"""The far end of a transport: the judge of the one device that its process can see."""

import contextlib
from typing import Any

from kernelarc.guard import devices
from kernelarc.guard.fault import Cancelled
from kernelarc.guard.judge.evaluation import Rules
from kernelarc.guard.judge.judge import open_judge
from kernelarc.guard.judge.service import JudgeService
from kernelarc.guard.remote.transport import Lost
from kernelarc.problem.errors import InputError, MachineError, one_line
from kernelarc.problem.model import Problem


class JudgeServer:
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()  # never closed: runners end with this process
        self._service: JudgeService | None = None

    def identify(self, device_type: str) -> devices.Identity:
        self._device = devices.choose_device(device_type)
        return devices.identify(self._device)

    def open(self, problem: Problem, rules: Rules, sharers: int) -> None:
        opening = open_judge(problem, self._device, rules, preload_inductor=True, sharers=sharers)
        (judge := self._stack.enter_context(opening)).launcher.wait_until_ready()
        self._service = JudgeService(judge)

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Once it is open, the methods are its service's. An exception is given, not raised."""
        try:
            return getattr(self._service or self, method)(*arguments)
        except Cancelled:
            return Cancelled()
        except Exception as error:
            return Lost(str(error) if isinstance(error, InputError | MachineError) else one_line(error))
