"""How a run's settings are decided: each at most once, by the first rule that has an opinion, and with its reason."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tipe.data.dataset import Dataset
from tipe.network import Network


class Choice(NamedTuple):
    """A setting's value. One that `is_risky` can spoil a result, so the run says its reason at once."""

    value: Any
    reason: str = ""
    is_risky: bool = False


# For each setting: its value, or a function that gives one, or gives None to leave it to the next rules.
Rules = Mapping[str, "Choice | Callable[[Draft], Choice | None]"]


@dataclass
class Draft:
    """A recipe in the making. `draft[name]` is a setting's value, which a rule may ask of any other setting.

    So no default depends on the order in which they are asked for.
    """

    given: Mapping[str, Any]
    rules: Sequence[Rules]  # the most specific first
    train: Dataset
    trained: Network | None  # the network that the run starts from
    is_pretrained: bool  # whether that is a large one, whose features serve any photo
    choices: dict[str, Choice] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.choice(name).value

    def choice(self, name: str) -> Choice:
        if name not in self.choices:
            self.choices[name] = self._chosen(name)
        return self.choices[name]

    def _chosen(self, name: str) -> Choice:
        if name in self.given:
            return Choice(self.given[name], "it was given")
        for rule in (rules[name] for rules in self.rules if name in rules):
            if choice := rule(self) if callable(rule) else rule:
                return choice
        return Choice(None)
