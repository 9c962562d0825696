"""A small PySide6 chat: python examples/qt_chat.py [MODEL]. Enter sends, and Escape stops.

The chat is saved, and its answers are durable: kill the window in mid-answer, open it again, and
the answer goes on. Ctrl+N begins a new chat.
"""

import re
import signal
import sys
from pathlib import Path

from PySide6 import QtWidgets as W
from PySide6.QtCore import QStandardPaths, Qt
from PySide6.QtGui import (
    QColor,
    QKeyEvent,
    QKeySequence,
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
SECTION_CHARACTERS = 3000
STYLE = """
* { font-size: 14px; }
#window, #page, QScrollArea, QTextBrowser { background: palette(base); border: none; }
#question { background: rgba(217, 108, 44, 40); border-radius: 12px; padding: 10px 14px; }
#reasoning QTextBrowser, #status { color: gray; font-size: 12px; }
#error { color: #c0392b; }
#notice { background: #fff1c2; color: #5c4400; border-radius: 8px; padding: 8px 12px; }
QLineEdit { border: 1px solid palette(mid); border-radius: 8px; padding: 9px; }
QPushButton { background: #c85a1e; color: white; border-radius: 8px; padding: 10px; width: 64px; }
QPushButton:disabled { background: palette(mid); }
QProgressBar { background: palette(midlight); border: none; max-height: 4px; }
QProgressBar::chunk { background: #c85a1e; }
"""


def label(name: str, text: str = "") -> W.QLabel:
    """Make a plain-text label. By default, a QLabel renders anything that looks like HTML."""
    widget = W.QLabel(objectName=name, textFormat=Qt.TextFormat.PlainText, wordWrap=True)
    widget.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    widget.setText(text)
    return widget


def render(markdown: str) -> QTextDocument:
    """Render untrusted Markdown. Images are removed before layout, when Qt would load them."""
    document = QTextDocument()
    document.setLayoutEnabled(False)
    document.setMarkdown(markdown, MARKDOWN)
    while not (image := document.find("\N{OBJECT REPLACEMENT CHARACTER}")).isNull():
        image.insertText("[image]", QTextCharFormat())
    block = document.begin()
    while block.isValid():
        block_format = block.blockFormat()
        if block_format.hasProperty(QTextFormat.Property.BlockCodeLanguage):
            block_format.setBackground(QColor(128, 128, 128, 30))
            block_format.setNonBreakableLines(False)
            QTextCursor(block).setBlockFormat(block_format)
        block = block.next()
    return document


class MarkdownSection(W.QTextBrowser):
    """A Markdown view that is as tall as its text, and does not open links."""

    def __init__(self) -> None:
        super().__init__(openLinks=False)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFixedHeight(0)

    def display(self, markdown: str) -> None:
        document = render(markdown)
        self.ensurePolished()
        document.setDefaultFont(self.font())
        self.setDocument(document)
        self.shown_document = document  # Keep a reference, because the view does not own it.
        document.documentLayout().documentSizeChanged.connect(self.fit)
        document.setLayoutEnabled(True)
        self.fit()

    def fit(self) -> None:
        self.setFixedHeight(int(self.document().size().height()) + 2)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


class StreamingMarkdown(W.QWidget):
    """Streamed Markdown, split into sections so that new text re-renders only the last one."""

    def __init__(self, name: str = "answer") -> None:
        super().__init__(objectName=name, visible=False)
        self.column = W.QVBoxLayout(self, spacing=0)
        self.column.setContentsMargins(0, 0, 0, 0)
        self.begin_section("")

    def begin_section(self, markdown: str) -> None:
        self.markdown, self.section = markdown, MarkdownSection()
        self.column.addWidget(self.section)

    def add(self, text: str) -> None:
        self.markdown += text
        for gap in re.compile(r"\n\n(?=[^\s\d])").finditer(self.markdown, SECTION_CHARACTERS):
            done, rest = self.markdown[: gap.start()], self.markdown[gap.end() :]
            if done.count("```") % 2 == 0:
                self.section.display(done)
                self.begin_section(rest)
                break
        self.section.display(self.markdown)
        self.show()


class Transcript(W.QScrollArea):
    """The list of messages. It scrolls to the newest text, unless the user has scrolled up."""

    def __init__(self) -> None:
        super().__init__(widgetResizable=True)
        self.setWidget(page := W.QWidget(objectName="page"))
        self.rows = W.QVBoxLayout(page)
        self.rows.setSpacing(10)
        self.rows.addStretch()
        self.auto_scroll = True
        bar = self.verticalScrollBar()
        bar.valueChanged.connect(lambda value: setattr(self, "auto_scroll", value == bar.maximum()))
        bar.rangeChanged.connect(lambda _, end: self.auto_scroll and bar.setValue(end))

    def add(self, row: W.QWidget) -> None:
        self.rows.insertWidget(self.rows.count() - 1, row)

    def clear(self) -> None:
        for row in self.widget().children():
            if isinstance(row, W.QWidget):
                row.deleteLater()


class QtChatWindow(W.QWidget):
    """The chat window: a transcript, a progress bar, an input line and a status line."""

    def __init__(self, client: stoker.Client, model: str, file: Path | None = None) -> None:
        """With a `file`, the chat is kept there, and its answers are durable."""
        super().__init__(objectName="window", windowTitle=f"Stoker: {model}", styleSheet=STYLE)
        self.transcript = Transcript()
        self.notice = label("notice", "The worker stopped and is restarting. Nothing is lost.")
        self.bar = W.QProgressBar(textVisible=False, maximum=0)
        self.entry = W.QLineEdit(placeholderText="Ask anything")
        self.button = W.QPushButton("Send", focusPolicy=Qt.FocusPolicy.NoFocus)
        self.status = label("status", "Starting…")
        self.lay_out()

        self.client, self.model, self.file = client, model, file
        self.conversation = self.new_conversation()
        self.job: Job | None = None
        self.bridge = Bridge(self, client)
        self.bridge.worker_lost.connect(self.notice.show)
        self.bridge.worker_back.connect(self.notice.hide)
        self.entry.returnPressed.connect(self.send)
        self.button.clicked.connect(lambda: self.job.stop() if self.job else self.send())
        load = self.bridge.load(model)
        load.progress.connect(self.show_progress)
        load.finished.connect(lambda info: self.show_status(f"{model} is ready on {info.device}"))
        load.failed.connect(self.show_error)
        if file and file.exists():
            self.entry.setReadOnly(True)
            restore = self.bridge.run(self.conversation.load, file)
            restore.finished.connect(self.show_saved_chat)
            restore.failed.connect(lambda error: self.show_error(f"{error}. Ctrl+N replaces it."))

    def new_conversation(self) -> stoker.Conversation:
        return self.client.conversation(overflow="slide", durable="qt-chat" if self.file else None)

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
        if self.job or self.entry.isReadOnly() or not (question := self.entry.text().strip()):
            return
        self.entry.clear()
        self.transcript.add(label("question", question))
        self.follow(job := self.bridge.chat(self.conversation, question, batch_seconds=0.05))
        # By the time of its first signal, the answer is journaled, and the saved file can name it.
        for first in (job.progress, job.tokens):
            first.connect(self.save, Qt.ConnectionType.SingleShotConnection)

    def show_saved_chat(self) -> None:
        messages, pending = self.conversation.messages, self.conversation.pending_answer
        for message in messages[:-1] if pending else messages:
            if message["role"] == "user":
                self.transcript.add(label("question", message["content"]))
            else:
                self.transcript.add(answer := StreamingMarkdown())
                answer.add(message["content"] or "")
        if pending:
            self.follow(self.bridge.resume(self.conversation, batch_seconds=0.05))
        self.entry.setReadOnly(False)

    def follow(self, job: Job) -> None:
        self.job = job
        self.button.setText("Stop")
        self.transcript.auto_scroll = True
        self.transcript.add(reasoning := StreamingMarkdown("reasoning"))
        self.transcript.add(answer := StreamingMarkdown())
        job.progress.connect(self.show_progress)
        job.tokens.connect(lambda _: self.show_status("Answering…"))
        job.reasoning.connect(reasoning.add)
        job.text.connect(answer.add)
        job.finished.connect(self.show_summary)
        job.failed.connect(self.show_error)
        for ending in (job.finished, job.failed):
            ending.connect(self.end_turn)

    def end_turn(self) -> None:
        self.job = None
        self.button.setText("Send")
        self.save()

    def save(self) -> None:
        if self.file:
            self.bridge.run(self.conversation.save, self.file).failed.connect(self.show_error)

    def new_chat(self) -> None:
        self.conversation = self.new_conversation()
        self.transcript.clear()
        self.entry.setReadOnly(False)
        self.save()

    def show_progress(self, report: stoker.Progress) -> None:
        self.bar.setRange(0, 100)
        self.bar.setValue(round(100 * report.progress))
        self.bar.show()
        self.status.setText(report.text)

    def show_summary(self, answer: stoker.ChatCompletion) -> None:
        endings = {"abort": "Stopped after ", "length": "Reached the length limit after "}
        ending = endings.get(answer.choices[0].finish_reason, "")
        self.show_status(f"{ending}{answer.usage.completion_tokens} tokens from {self.model}")

    def show_error(self, error: Exception | str) -> None:
        self.notice.hide()
        if not isinstance(error, stoker.AbortedError):
            self.transcript.add(label("error", str(error)))
        self.show_status("")

    def show_status(self, status: str) -> None:
        self.bar.hide()
        self.status.setText(status)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Escape and self.job:
            self.job.stop()
        elif event.matches(QKeySequence.StandardKey.New) and not self.job:
            self.new_chat()


if __name__ == "__main__":
    with stoker.spawn() as client:
        app = W.QApplication(applicationName="stoker-qt-chat")
        folder = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.AppDataLocation)
        signal.signal(signal.SIGINT, lambda *_: app.quit())
        window = QtChatWindow(
            client, sys.argv[1] if sys.argv[1:] else MODEL, Path(folder, "chat.json")
        )
        window.show()
        app.exec()
