"""Uses examples/qt_documents.py as a person would, against a scripted worker."""

import threading

import pytest
from PySide6.QtWidgets import QMessageBox

from examples import qt_documents
from stoker.testing import Crash, ReportProgress, ToolCall
from tests.client.gui.test_gui import QtDriver, raised  # noqa: F401


@pytest.fixture
def ui(raised):  # noqa: F811
    driver = QtDriver()
    yield driver
    driver.destroy(driver.root)


@pytest.fixture
def window(ui, stoker_worker, connect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = {"lease.txt": "The rent is due on the 3rd."} | {
        f"{i}.txt": "Tomatoes." for i in range(4)
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8-sig")
    window = qt_documents.DocumentsWindow(connect(stoker_worker.endpoint))
    window.setParent(ui.root)
    window.add_files([*texts])
    ui.until(lambda: window.files.count() == len(texts))
    return window


def ask(window, question):
    window.entry.setText(question)
    window.ask.click()


def test_a_download_holds_up_no_answer_and_can_be_stopped(ui, window, stoker_worker):
    steps = [ReportProgress(0.5), finish := threading.Event()]
    stoker_worker.add_model("acme/big", size=8 * 10**9, quantizations=["Q8_0"], download=steps)
    window.picker.setCurrentText("acme/big")
    window.describe_model("acme/big")
    ui.until(lambda: window.facts.text().startswith("8,000 MB to download"))
    assert "Q8_0" in window.facts.text()

    window.use.click()
    stoker_worker.answer("On the ", Crash(), "3rd.")
    ask(window, "When is the rent due?")
    ui.until(lambda: window.ask not in window.running)
    assert "On the 3rd.\nSources: " in window.log.toPlainText()
    prompt = stoker_worker.requests[-1]["messages"][-1]["content"]
    assert prompt.startswith("From lease.txt: The rent is due on the 3rd.\n\n")
    assert window.chat.messages[1]["content"] == "When is the rent due?"
    assert "lease.txt" in window.chat.messages[2]["metadata"]["sources"]

    assert window.use.text() == "Stop"
    window.use.click()
    ui.until(lambda: window.use.text() == "Use")
    assert not window.client.models.retrieve("acme/big").stored
    finish.set()
    window.use.click()
    ui.until(lambda: not window.running and window.facts.text().startswith("Stored"))
    assert "acme/big" in [each.model_id for each in window.client.status().models]


@pytest.mark.parametrize(("button", "result"), [("Yes", "Saved"), ("No", "The user refused")])
def test_the_tool_asks_before_it_runs(ui, window, stoker_worker, tmp_path, button, result):
    stoker_worker.answer(ToolCall("save_note", {"text": "Pay"}))
    stoker_worker.answer("All right.")
    ask(window, "Make a note")
    ui.until(lambda: window.findChild(QMessageBox))
    assert not (tmp_path / "notes.txt").exists()
    window.findChild(QMessageBox).button(QMessageBox.StandardButton[button]).click()
    ui.until(lambda: not window.running)
    assert stoker_worker.requests[-1]["messages"][-1]["content"].startswith(result)
    assert (tmp_path / "notes.txt").exists() == (button == "Yes")


def test_the_form_fills_in_as_it_streams(ui, window, stoker_worker):
    def shown():
        return [each.toPlainText() for each in window.form.values()]

    go_on = threading.Event()
    stoker_worker.answer('{"title": "Lease", "author": "Maria', go_on, ' Holm", "summary": "Rent"}')
    window.fill.click()
    ui.until(lambda: shown() == ["Lease", "Maria", ""])
    go_on.set()
    ui.until(lambda: not window.running)
    assert shown() == ["Lease", "Maria Holm", "Rent"]
