"""Shows the predictions of a regression network."""

from pathlib import Path

from tipe.evaluation import Evaluation
from tipe.tasks.presenter import Presenter


class RegressionPresenter(Presenter):
    """A record has the `values` by name. The chart plots predictions against labels."""

    web_script = Path(__file__).with_name("answer.js")

    def draw_chart(self, evaluation: Evaluation, folder: Path) -> list[str]:
        """Write a plot of predicted against true values into a folder, and return a list of that file's name."""
        from tipe.tasks.regress.plots import scatter

        scatter(evaluation, folder / "scatter.png")
        return ["scatter.png"]
