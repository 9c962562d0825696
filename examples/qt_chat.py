"""A small PySide6 chat: python examples/qt_chat.py [MODEL]. Enter sends, and Escape stops."""

import re
import signal
import sys

from PySide6 import QtWidgets as W
from PySide6.QtCore import Qt
from PySide6.QtGui import (
    QColor,
    QKeyEvent,
    QTextCharFormat,
    QTextCursor,
    QTextDocument,
    QTextFormat,
    QWheelEvent,
)

import stoker
from stoker.qt import Bridge, Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKDOWN = (
    QTextDocument.MarkdownFeature.MarkdownDialectGitHub
    | QTextDocument.MarkdownFeature.MarkdownNoHTML
)
PASSAGE_CHARACTERS = 3000
STYLE = """
* { font-size: 14px; }
#window, #page, QScrollArea, QTextBrowser { background: palette(base); border: none; }
#question { background: rgba(217, 108, 44, 40); border-radius: 12px; padding: 10px 14px; }
#thought QTextBrowser, #status { color: gray; font-size: 12px; }
#error { color: #c0392b; }
#notice { background: #fff1c2; color: #5c4400; border-radius: 8px; padding: 8px 12px; }
QLineEdit { border: 1px solid palette(mid); border-radius: 8px; padding: 9px; }
QPushButton { background: #c85a1e; color: white; border-radius: 8px; padding: 10px; width: 64px; }
QPushButton:disabled { background: palette(mid); }
QProgressBar { background: palette(midlight); border: none; max-height: 4px; }
QProgressBar::chunk { background: #c85a1e; }
"""


def label(name: str, text: str = "") -> W.QLabel:
    """Plain text, since a QLabel would otherwise render whatever looks like HTML."""
    made = W.QLabel(objectName=name, textFormat=Qt.TextFormat.PlainText, wordWrap=True)
    made.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    made.setText(text)
    return made


def render(markdown: str) -> QTextDocument:
    """HTML stays text. Images go before any layout, which is when Qt would read their files."""
    document = QTextDocument()
    document.setLayoutEnabled(False)
    document.setMarkdown(markdown, MARKDOWN)
    while not (image := document.find("\N{OBJECT REPLACEMENT CHARACTER}")).isNull():
        image.insertText("[image]", QTextCharFormat())
    block = document.begin()
    while block.isValid():
        if (shape := block.blockFormat()).hasProperty(QTextFormat.Property.BlockCodeLanguage):
            shape.setBackground(QColor(128, 128, 128, 30))
            shape.setNonBreakableLines(False)
            QTextCursor(block).setBlockFormat(shape)
        block = block.next()
    return document


class Passage(W.QTextBrowser):
    """Markdown, as tall as its text. Its links lead nowhere."""

    def __init__(self) -> None:
        super().__init__(openLinks=False)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFixedHeight(0)

    def display(self, markdown: str) -> None:
        document = render(markdown)
        self.ensurePolished()
        document.setDefaultFont(self.font())
        self.setDocument(document)
        self.shown = document  # The view does not own it.
        document.documentLayout().documentSizeChanged.connect(self.fit)
        document.setLayoutEnabled(True)
        self.fit()

    def fit(self) -> None:
        self.setFixedHeight(int(self.document().size().height()) + 2)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


class Answer(W.QWidget):
    """Grows in passages and renders only the last again, so a long one costs no more per batch."""

    def __init__(self, name: str = "answer") -> None:
        super().__init__(objectName=name, visible=False)
        self.column = W.QVBoxLayout(self, spacing=0)
        self.column.setContentsMargins(0, 0, 0, 0)
        self.begin_passage("")

    def begin_passage(self, markdown: str) -> None:
        self.markdown, self.passage = markdown, Passage()
        self.column.addWidget(self.passage)

    def add(self, text: str) -> None:
        self.markdown += text
        for gap in re.compile(r"\n\n(?=[^\s\d])").finditer(self.markdown, PASSAGE_CHARACTERS):
            done, rest = self.markdown[: gap.start()], self.markdown[gap.end() :]
            if done.count("```") % 2 == 0:
                self.passage.display(done)
                self.begin_passage(rest)
                break
        self.passage.display(self.markdown)
        self.show()


class Transcript(W.QScrollArea):
    """Follows the newest text, unless the reader has scrolled up."""

    def __init__(self) -> None:
        super().__init__(widgetResizable=True)
        self.setWidget(page := W.QWidget(objectName="page"))
        self.rows = W.QVBoxLayout(page)
        self.rows.setSpacing(10)
        self.rows.addStretch()
        self.following = True
        bar = self.verticalScrollBar()
        bar.valueChanged.connect(lambda at: setattr(self, "following", at == bar.maximum()))
        bar.rangeChanged.connect(lambda _, end: self.following and bar.setValue(end))

    def add(self, row: W.QWidget) -> None:
        self.rows.insertWidget(self.rows.count() - 1, row)


class Window(W.QWidget):
    def __init__(self, client: stoker.Client, model: str) -> None:
        super().__init__(objectName="window", windowTitle=f"Stoker: {model}", styleSheet=STYLE)
        self.transcript = Transcript()
        self.notice = label("notice", "The worker stopped and is restarting. Nothing is lost.")
        self.bar = W.QProgressBar(textVisible=False, maximum=0)
        self.entry = W.QLineEdit(placeholderText="Ask anything")
        self.button = W.QPushButton("Send", focusPolicy=Qt.FocusPolicy.NoFocus)
        self.status = label("status", "Starting…")
        self.lay_out()

        self.model = model
        self.conversation = client.conversation(overflow="slide")
        self.job: Job | None = None
        self.bridge = Bridge(self, client)
        self.bridge.worker_lost.connect(self.notice.show)
        self.bridge.worker_back.connect(self.notice.hide)
        self.entry.returnPressed.connect(self.send)
        self.button.clicked.connect(lambda: self.job.stop() if self.job else self.send())
        load = self.bridge.load(model)
        load.progress.connect(self.show_progress)
        load.finished.connect(lambda info: self.rest(f"{model} is ready on {info.device}"))
        load.failed.connect(self.show_error)

    def lay_out(self) -> None:
        row = W.QHBoxLayout()
        row.addWidget(self.entry)
        row.addWidget(self.button)
        column = W.QVBoxLayout(self)
        column.addWidget(self.transcript, stretch=1)
        column.addWidget(self.notice)
        column.addWidget(self.bar)
        column.addLayout(row)
        column.addWidget(self.status)
        self.notice.hide()
        self.entry.setFocus()
        self.resize(720, 600)

    def send(self) -> None:
        if self.job or not (question := self.entry.text().strip()):
            return
        self.entry.clear()
        self.button.setText("Stop")
        self.transcript.following = True
        thought, answer = Answer("thought"), Answer()
        for row in (label("question", question), thought, answer):
            self.transcript.add(row)

        self.job = job = self.bridge.chat(self.conversation, question, batch_seconds=0.05)
        job.progress.connect(self.show_progress)
        job.tokens.connect(lambda _: self.rest("Answering…"))
        job.reasoning.connect(thought.add)
        job.text.connect(answer.add)
        job.finished.connect(self.show_summary)
        job.failed.connect(self.show_error)
        for ending in (job.finished, job.failed):
            ending.connect(self.end_turn)

    def end_turn(self) -> None:
        self.job = None
        self.button.setText("Send")

    def show_progress(self, report: stoker.Progress) -> None:
        self.bar.setRange(0, 100)
        self.bar.setValue(round(100 * report.progress))
        self.bar.show()
        self.status.setText(report.text)

    def show_summary(self, answer: stoker.ChatCompletion) -> None:
        endings = {"abort": "Stopped after ", "length": "Out of room after "}
        ending = endings.get(answer.choices[0].finish_reason, "")
        self.rest(f"{ending}{answer.usage.completion_tokens} tokens from {self.model}")

    def show_error(self, error: Exception) -> None:
        self.notice.hide()
        if not isinstance(error, stoker.AbortedError):
            self.transcript.add(label("error", str(error)))
        self.rest("")

    def rest(self, status: str) -> None:
        self.bar.hide()
        self.status.setText(status)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape and self.job:
            self.job.stop()


if __name__ == "__main__":
    with stoker.spawn() as client:
        app = W.QApplication()
        signal.signal(signal.SIGINT, lambda *_: app.quit())
        window = Window(client, sys.argv[1] if sys.argv[1:] else MODEL)
        window.show()
        app.exec()
