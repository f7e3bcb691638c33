from collections.abc import Iterable
from typing import Any

class Program:
    kernels: tuple[Any, ...]
    scratch: int
    def __init__(self, kernels: Iterable[Any]) -> None: ...

class Pool:
    threads: int
    process: int
    def __init__(self, threads: int) -> None: ...
    def run(self, program: Program, scratch: int, seconds: int = 0) -> None: ...

def instruction_sets() -> list[str]: ...
