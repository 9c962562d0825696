"""Chat with your text files: python examples/qt_documents.py [FILE...]"""

import heapq
import operator
import sys
import textwrap
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from PySide6 import QtWidgets as W
from PySide6.QtCore import Qt
from PySide6.QtGui import QTextCursor

import stoker
from stoker.qt import Bridge, Job

MODELS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FORM_PROMPT = "Describe this document as JSON: its title, its author and a one-sentence summary."
PLAIN = Qt.TextFormat.PlainText  # By default, Qt renders anything that looks like HTML.

T = TypeVar("T")


@dataclass
class Card:
    """The form that the model fills in."""

    title: str
    author: str
    summary: str


class Passage(NamedTuple):
    """A part of a file, with its embedding."""

    file: str
    text: str
    vector: list[float]


def index(client: stoker.Client, path: Path, on_progress: Callable[..., object]) -> list[Passage]:
    texts, passages = textwrap.wrap(path.read_text("utf-8-sig"), 600), []
    for batch in (texts[start : start + 256] for start in range(0, len(texts), 256)):
        answer = client.embeddings.create(
            model=EMBEDDER,
            input=batch,
            priority="background",
            truncate=True,
            on_progress=on_progress,
        )
        passages += [Passage(path.name, batch[e.index], e.embedding) for e in answer.data]
    return passages


def search(client: stoker.Client, passages: list[Passage], question: str) -> list[Passage]:
    """Embeddings quickly find twenty candidates, and the slower reranker picks the best three."""
    if not passages:
        return []
    query = client.embeddings.create(model=EMBEDDER, input=question, truncate=True).data[0]
    near = heapq.nlargest(20, passages, lambda p: sum(map(operator.mul, p.vector, query.embedding)))
    best = client.rerank(question, [p.text for p in near], model=RERANKER, top_n=3, truncate=True)
    return [near[each.index] for each in best.results]


def save_note(text: str) -> str:
    """Save a note. Use this only if the user asks for a note."""
    with Path("notes.txt").open("a", encoding="utf-8") as notes:
        print(text, file=notes)
    return "Saved to notes.txt"


def column(*widgets: W.QWidget) -> W.QWidget:
    layout = W.QVBoxLayout(container := W.QWidget())
    for widget in widgets:
        layout.addWidget(widget)
    return container


def row(wide: W.QWidget, narrow: W.QWidget) -> W.QWidget:
    layout = W.QHBoxLayout(container := W.QWidget())
    layout.setContentsMargins(0, 0, 0, 0)
    layout.addWidget(wide, stretch=1)
    layout.addWidget(narrow)
    return container


class DocumentsWindow(W.QMainWindow):
    """A model picker above a chat, beside the list of files and a form."""

    def __init__(self, client: stoker.Client) -> None:
        super().__init__()
        self.client, self.bridge = client, Bridge(self, client)
        self.chat = client.conversation("Answer briefly.", overflow="slide", tools=[save_note])
        self.passages: list[Passage] = []
        self.running: dict[W.QPushButton, Job[Any]] = {}

        self.picker, self.use = W.QComboBox(editable=True), W.QPushButton("Use")
        self.facts, self.state = W.QLabel(textFormat=PLAIN), W.QLabel(textFormat=PLAIN)
        self.log, self.entry = W.QPlainTextEdit(readOnly=True), W.QLineEdit()
        self.ask, self.fill = W.QPushButton("Ask"), W.QPushButton("Describe the file")
        self.files, add = W.QListWidget(), W.QPushButton("Add files…")
        self.form = {f.name: W.QPlainTextEdit() for f in fields(Card)}
        form = [w for name, field in self.form.items() for w in (W.QLabel(name.title()), field)]
        top, bottom = row(self.picker, self.use), row(self.entry, self.ask)
        side = column(self.files, add, *form, self.fill)
        self.setCentralWidget(row(column(top, self.facts, self.log, bottom), side))
        self.facts.setWordWrap(True)
        self.statusBar().addPermanentWidget(self.state)
        self.resize(900, 600)

        self.picker.addItems(MODELS)
        self.picker.textActivated.connect(self.describe_model)
        self.use.clicked.connect(lambda: self.start_or_stop(self.use, self.download))
        self.ask.clicked.connect(lambda: self.start_or_stop(self.ask, self.retrieve))
        self.fill.clicked.connect(lambda: self.start_or_stop(self.fill, self.fill_form))
        self.entry.returnPressed.connect(self.retrieve)
        add.clicked.connect(lambda: self.add_files(W.QFileDialog.getOpenFileNames(self)[0]))
        self.bridge.state_changed.connect(lambda state: self.state.setText(state.text))
        self.describe_model(MODELS[0])

    def start_or_stop(self, button: W.QPushButton, start: Callable[[], None]) -> None:
        if button in self.running:
            self.running[button].stop()
        else:
            start()

    def watch(self, job: Job[T], button: W.QPushButton | None = None) -> Job[T]:
        """Show a job's progress and its failure, and make `button` stop it while it runs."""
        job.progress.connect(self.show_progress)
        job.failed.connect(lambda error: self.log.appendPlainText(f"⚠ {error}"))
        if button:
            label, self.running[button] = button.text(), job
            button.setText("Stop")
            for ending in (job.finished, job.failed):
                ending.connect(lambda _: self.running.pop(button))
                ending.connect(lambda _: button.setText(label))
        return job

    def show_progress(self, report: stoker.Progress) -> None:
        self.statusBar().showMessage(report.text, 2000)

    def describe_model(self, name: str) -> None:
        job = self.bridge.run(self.client.models.retrieve, name)
        self.watch(job).finished.connect(self.show_facts)

    def show_facts(self, model: stoker.StoredModel) -> None:
        size = "Stored" if model.stored else f"{model.download_size / 1e6:,.0f} MB to download"
        context = [f"{model.plan.context_size:,} tokens"] if model.plan else []
        facts = [size, *context, *model.capabilities, *model.quantizations]
        self.facts.setText(model.load_error or " · ".join(facts))

    def download(self) -> None:
        """The current model goes on answering until the new one is stored."""
        name = self.picker.currentText().strip()
        pull = self.watch(self.bridge.pull(name), self.use)
        pull.finished.connect(lambda _: self.watch(self.bridge.load(name), self.use))
        pull.finished.connect(lambda _: self.describe_model(name))

    def add_files(self, names: list[str]) -> None:
        for path in map(Path, names):
            job = self.bridge.run(index, self.client, path, on_progress=self.show_progress)
            self.watch(job).finished.connect(self.add_passages)

    def add_passages(self, passages: list[Passage]) -> None:
        self.passages = self.passages + passages  # A search may still be reading the old list.
        self.files.addItems([each.file for each in passages[:1]])
        self.files.setCurrentRow(self.files.count() - 1)

    def retrieve(self) -> None:
        if self.ask not in self.running and (question := self.entry.text().strip()):
            job = self.bridge.run(search, self.client, self.passages, question)
            self.watch(job, self.ask).finished.connect(lambda found: self.answer(question, found))

    def answer(self, question: str, found: list[Passage]) -> None:
        self.entry.clear()
        self.log.appendPlainText(f"> {question}\n")
        excerpts = [f"From {each.file}: {each.text}" for each in found]
        job = self.bridge.chat(self.chat, question, excerpts=excerpts, approve=self.approve)
        self.watch(job, self.ask).text.connect(self.write)
        job.finished.connect(lambda _: self.cite([*dict.fromkeys(each.file for each in found)]))

    def write(self, text: str) -> None:
        self.log.moveCursor(QTextCursor.MoveOperation.End)
        self.log.insertPlainText(text)

    def cite(self, sources: list[str]) -> None:
        self.chat.annotate(-1, {"sources": sources})
        self.write(f"\nSources: {', '.join(sources)}\n" if sources else "\n")

    def approve(self, name: str, arguments: dict[str, Any]) -> Future[bool]:
        """Open a dialog and return at once. The tool waits for the future, off the UI thread."""
        decision, buttons = Future[bool](), W.QMessageBox.StandardButton
        dialog = W.QMessageBox(self, text=f"Run {name}?\n{arguments}", textFormat=PLAIN)
        dialog.setStandardButtons(buttons.Yes | buttons.No)
        dialog.setDefaultButton(buttons.No)
        dialog.finished.connect(lambda button: decision.set_result(button == buttons.Yes))
        dialog.finished.connect(dialog.deleteLater)
        dialog.open()
        return decision

    def fill_form(self) -> None:
        if not (item := self.files.currentItem()):
            return self.log.appendPlainText("⚠ Add a file first")
        start = [each.text for each in self.passages if each.file == item.text()][:3]
        reader = self.client.conversation(temperature=0, max_tokens=300)
        job = self.bridge.chat(reader, FORM_PROMPT, excerpts=start, response_format=Card)
        self.watch(job, self.fill).partial.connect(self.show_card)

    def show_card(self, card: stoker.Partial[Card]) -> None:
        for name, field in self.form.items():
            field.setPlainText(card.data.get(name, ""))


if __name__ == "__main__":
    with stoker.spawn() as client:
        app = W.QApplication()
        window = DocumentsWindow(client)
        window.add_files(sys.argv[1:])
        window.show()
        app.exec()
