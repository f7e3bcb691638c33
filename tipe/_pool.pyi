from collections.abc import Iterable
from typing import Any

claim: int

class ItemRange:
    def __init__(self, whole: Any, first: int, last: int) -> None: ...

class Clock:
    seed: int
    step: int
    first_sample: int

class Pace:
    rate: float
    gradient_scale: float
    step: float

class Program:
    kernels: tuple[Any, ...]
    scratch: int
    def __init__(self, kernels: Iterable[Any]) -> None: ...

class ThreadPool:
    threads: int
    process: int
    def __init__(self, threads: int) -> None: ...
    def run(self, program: Program, scratch: int, seconds: int = 0) -> None: ...

def instruction_sets() -> list[str]: ...
