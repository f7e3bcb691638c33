"""`Run`: what `tipe.train` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from tipe.evaluation import Evaluation
from tipe.model import Model
from tipe.support.files import reading
from tipe.support.run_files import REPORT
from tipe.support.text import escaped
from tipe.training.state import History


@dataclass(frozen=True)
class Run:
    """A finished run. In a notebook it shows its report.

    Attributes:
        folder: Where its files are.
        model: The model that is in model.onnx.
        evaluation: That model's result on the test split; or the `cross_validation`, if there is no test split.
            None, and there is then no report, if the model may have been trained on every image that could test it.
        best_epoch: The epoch that the model is from. 0 is a pretrained head that no epoch beat.
        seconds: The time that training took, in this call.
        history: The metrics of each epoch, as `Trainer.fit` returns them.
        files: What each file in the folder is for, by its name. Empty on the MPI ranks that write nothing.
        cross_validation: The result of the folds, if there were any.
    """

    folder: Path
    model: Model
    evaluation: Evaluation | None
    best_epoch: int
    seconds: float
    history: History = field(repr=False)
    files: dict[str, str] = field(repr=False)
    cross_validation: Evaluation | None = field(repr=False, default=None)

    @property
    def report(self) -> Path:
        """The path of report.html."""
        return self.folder / REPORT

    def _repr_html_(self) -> str | None:
        """Return the report in a sandboxed frame, for a notebook to show; or None if the run has no report."""
        if not self.evaluation:
            return None
        with reading(self.report) as file:
            page = escaped(file.read().decode().replace("\n", " "))
        return f'<iframe title="The report" sandbox srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'
