"""Builds a run's report.html: one file without scripts, whose size does not grow with the data.

`facts` is the content of the run's results.json. A leak is a test image that has a near-duplicate in the training
split. A suspect is a training image whose label looks wrong.
"""

from collections.abc import Sequence
from pathlib import Path

from tipe.data import Data, Dataset
from tipe.evaluation import Evaluation, curve_names, metric_rows, show, show_metrics, title_of
from tipe.run.report.cards import card, card_grid, plain_card
from tipe.run.report.charts import chart
from tipe.run.report.facts import Facts
from tipe.run.report.glossary import glossary
from tipe.run.report.tables import confusion_matrix, table
from tipe.support.run_files import DUPLICATES, MISTAKES, RESULTS, SUSPECTS
from tipe.support.text import counted, escaped, paragraph
from tipe.tasks import TASKS
from tipe.tasks.predictor import Predictor

MOST_CLASSES = 200  # rows in the table of classes


def render_report(facts: Facts, evaluation: Evaluation, predictor: Predictor, data: Data) -> str:
    """Return the HTML of a run's report. A section with nothing to show is left out.

    Args:
        facts: The content of the run's results.json, with a `command` that names none of the user's folders.
        evaluation: The model's result on `data.test`.
        predictor: The trained model.
        data: The run's splits, from which the images are read. `data.test` has only those that were scored.
    """
    presenter = TASKS[predictor.task].presenter
    sections = {
        f"Results by {evaluation.row_noun}": classes_section(evaluation),
        "Confusion matrix": confusion_section(facts, evaluation),
        "What the metrics mean": glossary(shown_metrics(evaluation)),
        "Mistakes": mistakes_section(facts, evaluation, predictor, data.test),
        "Labels that look wrong": suspects_section(facts, data.train),
        "Test images with a near-duplicate in training": leaks_section(facts, data),
        "Near-duplicates": duplicates_section(facts, data.train),
        "Training curves": curves_section(facts),
        "Repeat this run": command_section(facts),
        "Settings": settings_section(facts),
    }
    body = summary_section(facts, evaluation, presenter.purpose) + "\n"
    for heading, content in sections.items():
        if content:
            body += f"<section><h2>{heading}</h2>{content}</section>\n"

    title = escaped(facts["name"])
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}: a run of tipe</title><link rel="icon" href="data:,"><style>{style}</style></head>
<body><h1><bdi>{title}</bdi></h1>{body}<footer>Trained with tipe {facts["version"]}</footer></body></html>
"""


def summary_section(facts: Facts, evaluation: Evaluation, purpose: str) -> str:
    """Return the report's opening: the headline metric, any warnings about it, how it was measured, and any notes.

    `purpose` says what the model does, in words that can follow "a model that".
    """
    metric = evaluation.headline.name
    headline = f'<p class="headline"><strong>{show(metric, evaluation.headline.value)}</strong> {title_of(metric)}</p>'
    warnings = sentence_list(facts["warnings"], "warnings", "Warning: ")

    method = f"cross-validated in {evaluation.folds} folds of" if evaluation.folds else "tested on"
    lines = [
        f"A model of {facts['parameters']:,} parameters that {purpose}. It was trained on {facts['train_images']:,} "
        f"images, and {method} {len(evaluation.labels):,}: {show_metrics(evaluation.shown)}.",
        *evaluation.summary,
    ]
    # An evaluation with folds is itself the cross-validation, which need not be given twice.
    if facts["cross_validation"] and not evaluation.folds:
        folds_headline = facts["cross_validation"]["headline"]
        folds_score = show_metrics({folds_headline["name"]: folds_headline["value"]})
        lines.append(f"Cross-validation on the training split gave {folds_score}.")
    notes = "<h3>Notes</h3>" + sentence_list(facts["notes"], "notes") if facts["notes"] else ""
    return f"<section>{headline}{warnings}{''.join(map(paragraph, lines))}{notes}</section>"


def sentence_list(texts: Sequence[str], css_class: str, prefix: str = "") -> str:
    """Return texts as a list, each with a capital letter and a full stop; or "" if there are none."""
    sentences = [f"{prefix}{text}".removesuffix(".") for text in texts]
    items = "".join(f"<li>{escaped(sentence[0].upper() + sentence[1:])}.</li>" for sentence in sentences)
    return f'<ul class="{css_class}">{items}</ul>' if items else ""


def shown_metrics(evaluation: Evaluation) -> set[str]:
    """Return the names of the metrics that the report shows."""
    names = {*evaluation.shown, *evaluation.figures.keys() & {"baseline", "calibration_error"}}
    return names.union(*evaluation.per_class[:1])


def classes_section(evaluation: Evaluation) -> str:
    """Return a table of the metrics of each class, with the weakest marked; or "" if the task has no such metrics."""
    rows = evaluation.weakest_rows(MOST_CLASSES)
    if not rows:
        return ""
    html = table(metric_rows(rows), "classes", evaluation.weakest_of(rows))
    if len(rows) < len(evaluation.classes):
        html += paragraph(f"These are the {len(rows)} weakest. All {len(evaluation.classes):,} are in {RESULTS}.")
    return html


def confusion_section(facts: Facts, evaluation: Evaluation) -> str:
    """Return the confusion matrix with a sentence on how to read it, or "" if the task has none."""
    confusion = facts["confusion"]
    if not confusion:
        return ""
    as_percentages = evaluation.unit != "images"  # pixels are too many to write out
    cell = "share" if as_percentages else "number"
    introduction = (
        f"Each row is a true class. A cell has the {cell} of its {evaluation.unit} that were predicted as the "
        "column's class, so those off the diagonal are mistakes."
    )
    if len(confusion["classes"]) < len(evaluation.classes):
        introduction += f" Of {len(evaluation.classes):,} classes, these are in the most mistakes."
    return paragraph(introduction) + confusion_matrix(confusion["classes"], confusion["counts"], as_percentages)


def mistakes_section(facts: Facts, evaluation: Evaluation, predictor: Predictor, test: Dataset) -> str:
    """Return cards of the test images that the model got most wrong, each drawn as its task illustrates it."""
    presenter = TASKS[predictor.task].presenter
    mistakes = facts["mistakes"][: presenter.most_illustrations]
    if not mistakes:
        return paragraph("The model got every image right.")
    extent = "Here they are" if len(mistakes) == facts["mistake_count"] else f"Here are the first {len(mistakes)}"
    introduction = (
        f"{MISTAKES} lists {counted(facts['mistake_count'], 'image')}, worst first. {extent}. Click an image to "
        f"enlarge it. {presenter.legend(evaluation)}"
    )
    cards = []
    for mistake in mistakes:
        illustration = presenter.illustration(predictor, evaluation, test, mistake["index"])
        cards.append(card(illustration, mistake) if illustration else plain_card(test, mistake))
    return (
        paragraph(introduction) + colour_key(presenter.colour_key(predictor)) + card_grid(cards, presenter.card_style)
    )


def colour_key(colours: dict[str, tuple[int, ...]]) -> str:
    """Return a list of names, each beside a swatch of its RGB colour; or "" if there are none."""
    items = [
        f'<li><span style="background:rgb{colour}"></span><bdi>{escaped(name)}</bdi></li>'
        for name, colour in colours.items()
    ]
    return f'<ul class="key">{"".join(items)}</ul>' if items else ""


def suspects_section(facts: Facts, train: Dataset) -> str:
    """Return cards of the training images whose labels look wrong, or "" if there are none."""
    if not facts["suspects"]:
        return ""
    introduction = (
        "These training images look like another class. Some are only hard. Correct or remove those that are "
        f"mislabelled, and train again. The whole list is in {SUSPECTS}."
    )
    return paragraph(introduction) + card_grid(plain_card(train, suspect) for suspect in facts["suspects"])


def leaks_section(facts: Facts, data: Data) -> str:
    """Return cards of test images, each beside its near-duplicate in the training split; or "" if none has one."""
    pairs = [
        card_grid([plain_card(data.test, test_image), plain_card(data.train, train_image)])
        for test_image, train_image in facts["leaks"]
    ]
    if not pairs:
        return ""
    introduction = f"Such images make the model look better than it is. The whole list is in {DUPLICATES}."
    return f'{paragraph(introduction)}<div class="pairs">{"".join(pairs)}</div>'


def duplicates_section(facts: Facts, train: Dataset) -> str:
    """Return cards of the largest groups of near-duplicates in the training split, or "" if there are none."""
    if not facts["groups"] or train.origin.has_stretches:  # which are no near-duplicates
        return ""
    html = paragraph(
        f"The training images have {counted(facts['group_count'], 'group')} of related images. Below are some images "
        "from each of the largest."
    )
    for group in facts["groups"]:
        html += card_grid(plain_card(train, member) for member in group)
    return html


def curves_section(facts: Facts) -> str:
    """Return a chart of the loss and one of the task's main metric, under a sentence on how training ended."""
    history = facts["history"]
    charts = "".join(chart(history, metric, facts["best_epoch"]) for metric in curve_names(history))
    return f'{paragraph(facts["ending"])}<div class="charts">{charts}</div>'


def command_section(facts: Facts) -> str:
    """Return the command that repeats the run, with what else the same model depends on."""
    conditions = f"tipe {facts['version']} and the instruction set {facts['instruction_set']}"
    if facts["ranks"] > 1:
        conditions += f", on {facts['ranks']} MPI ranks with --distributed"
    if not facts["command"]:
        reason = "it was given its data or a model as Python objects, or an earlier release began it"
        return paragraph(f"No command repeats this run: {reason}. It used {conditions}.")
    if facts["was_changed_on_resume"]:
        promise = "The run was changed when it was resumed, so this gives a similar model, but not the same one."
    else:
        promise = f"With {conditions}, this gives the same model, bit for bit."
    paths = f"Paths are cut to their last names here, and are whole in {RESULTS}."
    words = " ".join(f"<span>{escaped(word)}</span>" for word in facts["command"].split(" "))  # which lines keep whole
    return f"<pre>{words}</pre>{paragraph(f'{promise} {paths}')}"


def settings_section(facts: Facts) -> str:
    """Return a table of the settings that had an effect, each as its option, with the reason for its value."""
    rows = [[setting["option"], setting["reason"] or "the default"] for setting in facts["settings"].values()]
    return table([["option", "why"], *rows], "settings")
